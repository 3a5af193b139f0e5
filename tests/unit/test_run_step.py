"""A `run` step stops at the first command that fails. bash runs what the Dockerfile says."""

import json
import re
import subprocess
import textwrap

import pytest

from torchkiln.build.dockerfile import render
from torchkiln.build.inputs import NO_SITE
from torchkiln.build.plan import Plan
from torchkiln.build.quoting import BASH
from torchkiln.errors import BadInput
from torchkiln.spec.workspace import Workspace


def script_of(kiln, typed):
    """`typed` is what follows `run:`, whose key is on line 3."""
    first, _, rest = typed.partition("\n")
    kiln.spec(f"base: cpu\nsteps:\n  - run: {first}\n{textwrap.indent(rest, ' ' * 6)}\n".encode())
    plan = Plan.of(Workspace(kiln.root).select("app")[0], None, [])
    joined = render(plan, NO_SITE).text.replace("\\\n", "")
    command = re.search(r"^RUN --mount=\S+ +(.*)", joined, re.MULTILINE)[1]
    return json.loads(command)[-1] if command.startswith("[") else command


def outcome(kiln, typed):
    script = script_of(kiln, typed)
    ran = subprocess.run([*BASH, script], cwd=kiln.root, capture_output=True, text=True, timeout=20)
    return ran.returncode, ran.stdout.split()


def as_list(*items):
    return json.dumps(items)


def as_script(*lines):
    return "\n".join(["|", *lines])


FAILING = [
    ("cd /nowhere && echo no", 1),
    ("true && (exit 7) && echo no", 7),
    ("! echo root | grep -q root", 1),
    ("true && ! true", 1),
    ("false || (exit 7)", 7),
    ("false || false && echo no", 1),
    ("false && echo no  # a comment", 1),
    ("false && echo no;", 1),
    ("false && echo no; echo no", 1),
    ("false | cat && echo no", 1),
    ("false && \\\n  echo no", 1),
    ("false &&\n  echo no", 1),
    ("false <<'END' && echo no\nit's && text\nEND", 1),
    ("false && cat <<-END\n\tno\n\tEND", 1),
    ("false && python3 -c 'print(1);exit()'", 1),
    ("test -d /nowhere && test -d /", 1),
    ("[ -d / ] && cd /nowhere && echo no", 1),
    ("for each in a b; do false && echo no; done", 1),
    ("if true; then\n  false && echo no\nfi", 1),
    ("case a in\n  (b) ;;\n  a) false && echo no;;\nesac", 1),
    ("{ false && echo no; } > /dev/null", 1),
    ("(false && echo no; echo no)", 1),
    ("true && { false; echo no; }", 1),
    ("(false; echo no) && echo no", 1),
    ("true && for n in 7 0; do (exit $n); done && echo no", 7),
    ("if true; then false; echo no; fi > /dev/null && echo no", 1),
    ("[ -d / ] && { false; echo no; } && echo no", 1),
    ("for n in 1 2; do false && break; done && echo no", 1),
    ("ours() {\n  false && echo no\n  echo no\n}\nours", 1),
    ("x=$(case a in a) echo ')';; esac) y=$((1 << 2)) z=(a b); false && echo no", 1),
    ("(exit 7) & job=$!\nwait $job", 7),
]


@pytest.mark.parametrize("form", [as_list, as_script])
@pytest.mark.parametrize(("command", "status"), FAILING)
def test_a_failure_stops_the_step_with_its_status(kiln, form, command, status):
    assert outcome(kiln, form("echo before", command, "echo after")) == (status, ["before"])


@pytest.mark.parametrize(
    "typed",
    ["cd /nowhere; echo no", "['false; echo no']", "false && :; echo no", "(false; true) && true"],
)
def test_so_does_a_failure_within_one_line(kiln, typed):
    assert outcome(kiln, typed) == (1, [])


@pytest.mark.parametrize("form", [as_list, as_script])
@pytest.mark.parametrize(
    ("lines", "printed"),
    [
        (["cd / && export A=b", "echo $PWD $A"], "/ b"),
        (["false && echo no || echo yes"], "yes"),
        (["! grep -q absent /dev/null"], ""),
        (["if false && true", "then echo no", "else echo yes", "fi"], "yes"),
        (["for n in 1 2; do", "[ $n = 2 ] | cat && break", "echo again", "done"], "again"),
        (["for n in 1 2; do", "(( n - 1 )) | cat && { echo $n; break; }", "done"], "2"),
        (["cat <<END", "false && it's", "END"], "false && it's"),
        (["echo 'a && b'", 'echo "$(false && echo no; echo c)"'], "a && b c"),
        (["true &&", "echo yes"], "yes"),
        (["set +e", "(exit 7) && echo no", "echo $?"], "7"),
        (["sleep 9 > /dev/null 2>&1 &", "kill $!"], ""),
        (["false || true &"], ""),
        (["true && for n in 1 2; do echo $n; done && echo 3"], "1 2 3"),
        (["(true; false) && echo no || echo yes"], "yes"),
        (["if (true; false) && true; then echo no; fi"], ""),
        (["for n in 0 1; do (true; (( n ))) && break; echo again; done"], "again"),
        (["{ (true; false) && echo no; } || echo yes"], "yes"),
    ],
)
def test_healthy_commands_run_to_their_end(kiln, form, lines, printed):
    assert outcome(kiln, form(*lines, "echo end")) == (0, [*printed.split(), "end"])


@pytest.mark.parametrize(
    "line",
    [
        "[ -f absent ] && rm absent",
        "[[ -f absent && -d / ]] && rm absent && echo no",
        "test -d / && test -f absent && rm absent",
        "command -v absent > /dev/null && absent",
        "echo a | grep -q b && echo no",
        "! test -d / && echo no",
    ],
)
def test_a_test_before_a_command_is_a_condition_in_a_script_and_not_in_a_list(kiln, line):
    assert outcome(kiln, as_script(line, "echo end")) == (0, ["end"])
    assert outcome(kiln, as_list(line, "echo end")) == (1, [])
    assert "write it with if" in script_of(kiln, as_list(line, "echo end"))


@pytest.mark.parametrize(
    ("typed", "script"),
    [
        ("cd /opt && make", "cd /opt && make"),
        ("set -eux; a; b", "set -eux; a; b"),
        ("(a || b) && if c; then d; fi && e", "(a || b) && if c; then d; fi && e"),
        ("if a; then b && c; fi", "if a; then b && c; fi"),
        (as_list("a b", "c || d", "e && f"), "set -e\na b\nc || d\ne && f"),
        (as_script("a && \\", "  b"), "set -e\na && \\\n  b"),
        (as_list("cd /opt && make", "b c"), "set -e\ncd /opt && make; (exit $?)\nb c"),
    ],
)
def test_only_what_needs_it_is_changed(kiln, typed, script):
    assert script_of(kiln, typed) == script


@pytest.mark.parametrize(
    ("typed", "printed"),
    [
        ("echo a &&\necho b", "a b"),
        ("echo a\n&& echo b", "a b"),
        ("echo a\n--flag", "a --flag"),
        ("echo a |\ncat", "a"),
        ("printf '<%s>' a \\\nb \\\nc", "<a><b><c>"),
        (">\nprintf '<%s>' a \\\nb", "<a><b>"),
        ("'printf ''<%s>'' a \\\nb'", "<a><b>"),
        ('"echo a \\\nb"', "a b"),
        (">-\nfor n in a b; do\necho $n;\ndone", "a b"),
        (">\necho a\n\necho b", "a b"),
        ("printf '<%s>' a \\\r      b", "<a><b>"),
        ("\necho a", "a"),
        ("echo a #b", "a"),
        ("echo it\\'s  # it's a comment", "it's"),
        ("'! false'", ""),
    ],
)
def test_lines_that_plainly_continue_are_one_command(kiln, typed, printed):
    assert outcome(kiln, typed) == (0, printed.split())


@pytest.mark.parametrize(
    ("typed", "line", "advice"),
    [
        ("mkdir /opt/a\ntouch /opt/b", 3, "For two commands, write `|` after the key"),
        ("\nmkdir /opt/a\ntouch /opt/b", 4, "end this line with a backslash"),
        (">\ncd /opt &&\nmkdir a\ntouch b", 5, "one command: mkdir a touch b"),
        ('"mkdir \\"a\\"\ntouch b"', 3, "one command"),
        ("\n- echo a\n- mkdir a\n  touch b", 5, "one command"),
        (">\nmake # all of it\n&& make install", 4, "this comment would swallow"),
        ('echo "a # b" > c', 3, 'write "echo \\"a # b\\" > c"'),
        ("! grep -q root /etc/passwd", 3, 'put quotes around all of that: "! ..."'),
        ("\n- echo a\n- ! grep a b", 5, "takes `!` for a tag"),
        ("&>log make", 3, 'write "&>log make"'),
        ("*.sh", 3, "starts with a symbol"),
        ("[make, ldconfig]", 3, "For several commands, write `run: |`"),
        ("[sh, -c, 'echo a']", 3, "sh -c 'echo a'"),
        ("[echo a,b]", 3, '"echo a,b"'),
        ("\n- apt-get install \\\n- git lfs", 4, "ends in a backslash"),
        ("\n- echo a\n- echo b \\", 5, "ends in a backslash"),
        ("mkdir /a \\", 3, "ends in a backslash"),
        ("\n- echo a\n  - echo b", 5, "indented further"),
        ("\n- echo it's\n- echo that's", 4, "leaves a quote or a bracket open"),
        ("\n- echo a\n- echo it's", 5, "leaves a quote or a bracket open"),
        ("\n- echo a\n- make all &\n- wait", 5, "`wait $job`"),
        ("\n- cat > a <<END\n- echo b", 3, "`<<END` never ends"),
        ("|\ncat <<END\na\n  END\nmake", 3, "`<<END` never ends"),
    ],
)
def test_what_may_mean_two_things_is_refused(kiln, typed, line, advice):
    with pytest.raises(BadInput, match=rf"^images/app/image\.yaml:{line}: ") as error:
        script_of(kiln, typed)
    assert advice in str(error.value)

"""An image without a compiler, as one that installs torch on a slim Python."""


def test_compile_is_not_run_and_says_what_it_needs(cli, tmp_path):
    check = cli.certify("compile", env={"PATH": tmp_path, "CXX": ""}).checks["compile"]
    assert check["status"] == "not-run"
    assert "needs g++" in check["message"]

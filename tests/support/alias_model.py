"""What an operator expects of a repository, in the simplest terms. It shares no code with ours."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Build:
    variant: str
    content: int
    hour: int


@dataclass(frozen=True, eq=False)
class Mark:
    """One revocation or hold."""

    kind: str
    build: Build


@dataclass
class RepositoryModel:
    commits: dict[Build, int] = field(default_factory=dict)
    """Each release, with the last commit that shipped it."""
    marks: set[Mark] = field(default_factory=set)
    lifted: set[Mark] = field(default_factory=set)
    aliases: dict[str, Build] = field(default_factory=dict)

    def ranking(self, variant):
        own = (build for build in self.commits if build.variant == variant)
        return sorted(own, key=self.commits.get, reverse=True)

    def is_revoked(self, build):
        return any(m.kind == "revoked" and m.build == build for m in self.marks)

    def holds(self, build):
        return {m for m in self.marks - self.lifted if m.kind == "held" and m.build == build}

    def good(self, variant):
        return [b for b in self.ranking(variant) if not (self.is_revoked(b) or self.holds(b))]

    def push(self, build, commit, has_git, anyway):
        """Returns whether it is refused."""
        is_new = build not in self.commits
        against = self._against_content(build) if is_new else set()
        if self.is_revoked(build) or (not anyway and any(m.build != build for m in against)):
            return True
        if anyway:
            self.lifted |= against | self.holds(build)
        before = self.commits.get(build, -1)
        overtakes = any(before < self.commits[b] < commit for b in self.ranking(build.variant))
        # Without git, a run that changes nothing leaves no trace.
        if is_new or (commit > before and (has_git or overtakes)):
            self.commits[build] = commit
        if is_new and not (anyway or self.holds(build)) and self._is_rolled_past(build, set()):
            self.marks.add(Mark("held", build))
        self._settle()
        return False

    def revoke(self, build):
        if not self.is_revoked(build):
            self.marks.add(Mark("revoked", build))
        self._settle()

    def roll_back(self, variant, to):
        """Returns whether it is refused."""
        ranking = self.ranking(variant)
        start = ranking.index(self.aliases[variant])
        to = to or next((b for b in ranking[start + 1 :] if b in self.good(variant)), None)
        if not to or self.is_revoked(to):
            return True
        for index, build in enumerate(ranking[: ranking.index(to)]):
            if not self.is_revoked(build) and (index >= start or not self.holds(build)):
                self.marks.add(Mark("held", build))
        self.lifted |= self.holds(to)
        self._settle()
        return False

    def mirror(self, source):
        self.marks |= source.marks
        self.lifted |= source.lifted
        for build in sorted(source.commits, key=source.commits.get, reverse=True):
            is_new = build not in self.commits
            self.commits[build] = source.commits[build]
            own = self._against_content(build) - source.marks
            if not is_new or source.is_revoked(build) or any(m.build == build for m in own):
                continue
            if own or self._is_rolled_past(build, source.marks):
                self.marks.add(Mark("held", build))
        self._settle()

    def prune(self, keep):
        for variant in {build.variant for build in self.commits}:
            ranking, good = self.ranking(variant), self.good(variant)
            for build in ranking[ranking.index(good[keep - 1]) + 1 :] if good[keep - 1 :] else []:
                del self.commits[build]

    def _against_content(self, build):
        same = (build.variant, build.content)
        return {m for m in self.marks - self.lifted if (m.build.variant, m.build.content) == same}

    def _is_rolled_past(self, build, ignored):
        ranking = self.ranking(build.variant)
        above = ranking[: ranking.index(build)]
        is_hidden = any(each in self.good(build.variant) for each in above)
        return not is_hidden and any(self.holds(each) - ignored for each in above)

    def _settle(self):
        for variant in {build.variant for build in self.commits}:
            if good := self.good(variant):
                self.aliases[variant] = good[0]

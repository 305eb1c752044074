"""Git, in a repository of the workspace. No argument can be read as an option, and nothing can be forced."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from agent_runtime.core.context import Context
from agent_runtime.errors import ToolError
from agent_runtime.tools.functions import tool_of
from agent_runtime.tools.git_process import Repository


def _named(pattern: str, kind: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"{text[:80]!r} is not {kind}")
        return text

    return AfterValidator(check)


# Neither can start with - or +, or hold the : of a refspec.
Branch = Annotated[str, _named(r"(?!.*\.\.)\w[\w./+-]{0,199}", "the name of a branch or a remote")]
Revision = Annotated[str, _named(r"[\w@][\w./+~^@{}-]{0,199}", "a revision")]
Paths = Annotated[tuple[str, ...], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Folder = Annotated[str, Field(description="The repository's folder in the workspace.")]


def git_status(context: Context, repository: Folder = ".") -> str:
    """The branch, and the files that differ from its last commit."""
    return Repository(context, repository).run("status", "--short", "--branch", "--untracked-files=all")


def git_diff(
    context: Context,
    paths: Paths = (),
    staged: bool = False,
    revision: Revision | None = None,
    repository: Folder = ".",
) -> str:
    """Changes that are not staged; or those that are; or those since a revision, or in a range such as a..b."""
    git = Repository(context, repository)
    options = ["--no-ext-diff", "--no-textconv", *(["--cached"] if staged else []), *filter(None, [revision])]
    return git.run("diff", *options, *git.paths(list(paths))) or "no changes"


def git_log(
    context: Context,
    count: Annotated[int, Field(ge=1, le=200)] = 10,
    revision: Revision = "HEAD",
    paths: Paths = (),
    repository: Folder = ".",
) -> str:
    """The latest commits."""
    git = Repository(context, repository)
    return git.run("log", f"--max-count={count}", "--format=%h %as %an: %s", revision, *git.paths(list(paths)))


def git_add(context: Context, paths: Annotated[Paths, Field(min_length=1)], repository: Folder = ".") -> str:
    """Stages files or folders, given from the top of the repository."""
    git = Repository(context, repository)
    return git.run("add", "--verbose", *git.paths(list(paths))) or "nothing new to stage"


def git_commit(context: Context, message: str, paths: Paths = (), repository: Folder = ".") -> str:
    """Commits what is staged. With `paths`, it stages those and commits nothing else."""
    git = Repository(context, repository)
    with git.workspace.lock:
        if present := [path for path in paths if os.path.lexists(git.folder / path)]:  # `commit` sees deletions.
            git.run("add", *git.paths(present))
        return git.recording("commit", "--file=-", "--cleanup=whitespace", *git.paths(list(paths)), text=message)


def git_branch(
    context: Context,
    name: Branch | None = None,
    start: Revision = "HEAD",
    delete: bool = False,
    repository: Folder = ".",
) -> str:
    """Lists the branches; or makes the one named; or deletes it, if it has been merged."""
    git = Repository(context, repository)
    if not name:
        return git.run("branch", "--all", "--verbose") or "no branches yet"
    return git.run("branch", *(["--delete", "--", name] if delete else ["--", name, start])) or f"made {name}"


def git_checkout(context: Context, branch: Revision, create: bool = False, repository: Folder = ".") -> str:
    """Switches to a branch or a commit, or to a new branch. It refuses if changes would be lost."""
    git = Repository(context, repository)
    with git.workspace.lock:
        if create:
            return git.run("checkout", "-b", branch, "--")
        for target in _meanings(git, branch):
            git.spare_settings("HEAD", target)
        return git.run("checkout", branch, "--")


def git_merge(context: Context, branch: Revision, repository: Folder = ".") -> str:
    """Merges a branch into the current one. A merge with conflicts is undone."""
    return _merged(Repository(context, repository), branch)


def git_stash(context: Context, action: Literal["push", "pop", "list"] = "push", repository: Folder = ".") -> str:
    """Sets changes aside, brings the latest back, or lists them."""
    git = Repository(context, repository)
    with git.workspace.lock:
        if action == "push":
            git.spare_settings("HEAD")
        elif action == "pop" and git.tried("rev-parse", "--verify", "--quiet", "refs/stash"):
            git.spare_settings("refs/stash^", "refs/stash")
        return git.recording("stash", action) or "nothing is stashed"


def git_clone(context: Context, url: str | None = None, folder: str = ".") -> str:
    """Clones one of the remotes that you are allowed into an empty folder.

    Args:
        url: By default, the first of them.
    """
    allowed = context.card.git.remotes
    url = url or next(iter(allowed), "")
    patterns = (re.escape(remote).replace(r"\*", r"\w[\w.-]*") for remote in allowed)
    if "*" in url or not any(re.fullmatch(pattern, url) for pattern in patterns):
        raise ToolError(f"{url[:200]!r} is not among the card's git.remotes: {', '.join(allowed) or 'it has none'}")
    git = Repository(context, folder, exists=False)
    source = url if ":" in url.partition("/")[0] else str(Path(url).expanduser().absolute())
    git.run("clone", "--no-hardlinks", "--template=", "--", source, str(git.folder))
    return f"cloned into {folder}"


def git_pull(
    context: Context, remote: Branch = "origin", branch: Branch | None = None, repository: Folder = "."
) -> str:
    """Fetches from a remote of the repository and merges. A merge with conflicts is undone."""
    git = Repository(context, repository)
    with git.workspace.lock:
        git.run("fetch", "--", _remote(git, remote), branch or _current(git))
        return _merged(git, "FETCH_HEAD")


def git_push(
    context: Context,
    remote: Branch = "origin",
    branch: Branch | None = None,
    commit: Revision | None = None,
    repository: Folder = ".",
) -> str:
    """Pushes a branch, by default the current one, to a remote of the repository. It never forces.

    Args:
        commit: What the remote's branch is to become, if not the tip of the local one.
    """
    git = Repository(context, repository)
    branch, commit = _pushed(git, branch, commit)
    return git.run("push", "--", _remote(git, remote), f"{commit}:refs/heads/{branch}")


def _preview_push(context: Context, arguments: Any) -> tuple[Any, str]:
    """What is approved is a commit, so that one made while the request waits is not pushed with it."""
    given = arguments.model_dump(by_alias=True)
    git = Repository(context, given["repository"])
    branch, commit = _pushed(git, given["branch"], given["commit"])
    remote = _remote(git, given["remote"])
    news = git.run("log", "--max-count=20", "--stat", "--format=%h %s", commit, "--not", f"--remotes={remote}", "--")
    detail = f"To {git.run('remote', 'get-url', '--push', '--', remote)}:\n{news[:4000] or 'no new commits'}"
    return type(arguments).model_validate(given | {"branch": branch, "commit": commit}), detail


def _pushed(git: Repository, branch: str | None, commit: str | None) -> tuple[str, str]:
    branch = branch or _current(git)
    if not (found := git.tried("rev-parse", "--verify", "--quiet", f"{commit or f'refs/heads/{branch}'}^{{commit}}")):
        raise ToolError(f"there is no commit {commit}" if commit else f"there is no commit on a branch {branch}")
    return branch, found


def _current(git: Repository) -> str:
    if not (found := git.run("branch", "--show-current")):
        raise ToolError("no branch is checked out; name one")
    return found


def _remote(git: Repository, name: str) -> str:
    """Checks that the remote exists, since git would take any other name for a path."""
    if name not in (known := git.run("remote").split()):
        raise ToolError(f"there is no remote {name}; there are: {', '.join(known) or 'none'}")
    return name


def _meanings(git: Repository, name: str) -> list[str]:
    """Returns what `checkout` would take the name for: a local branch, else a tag, else a remote's branch."""
    for revision in (f"refs/heads/{name}", name):
        if found := git.tried("rev-parse", "--verify", "--quiet", revision):
            return found.split()[-1:]
    return git.run("for-each-ref", "--format=%(objectname)", f"refs/remotes/*/{name}").split()


def _merged(git: Repository, revision: str) -> str:
    with git.workspace.lock:
        if git.tried("rev-parse", "--verify", "--quiet", "MERGE_HEAD"):
            raise ToolError("someone's merge is unfinished here")
        if git.tried("rev-parse", "--verify", "--quiet", "HEAD"):
            git.spare_settings(f"HEAD...{revision}")
        try:
            return git.recording("merge", "--no-edit", "--", revision)
        except ToolError as error:
            undone = "" if git.tried("merge", "--abort") is None else "\nThe merge was undone."
            raise ToolError(f"{error}{undone}") from None


TOOLS = (
    *(tool_of(function, effect="read") for function in (git_status, git_diff, git_log)),
    tool_of(git_add, repeatable=True),
    *(tool_of(function) for function in (git_commit, git_checkout, git_merge, git_stash)),
    replace(tool_of(git_branch), deletes=lambda arguments: arguments.model_dump(by_alias=True)["delete"]),
    tool_of(git_clone, effect="external"),
    tool_of(git_pull, effect="external"),
    replace(tool_of(git_push, effect="external", repeatable=True), preview=_preview_push),
)

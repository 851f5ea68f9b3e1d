"""The public surface as lines of the form `subject: fact`, and the rule that compares two sets of them."""

from tests.compatibility import declared, served

# The one kind of fact that binds the user. All others bind the server.
REQUIRES = "requires "


def describe(folder):
    """The sorted lines for the installed code. A server runs in `folder` meanwhile."""
    facts = {*declared.facts(), *served.facts(folder)}
    return sorted(f"{subject}: {fact}" for subject, fact in facts)


def breaks(released, current):
    """What would break a user of the release: a fact that is gone, or a new demand on an old subject."""
    old, new = ({tuple(line.split(": ", 1)) for line in lines} for lines in (released, current))
    subjects = {subject for subject, _ in old}
    gone = [f"gone or changed: {subject}: {fact}" for subject, fact in old - new if not _is_demand(fact)]
    demanded = [
        f"newly demanded: {subject}: {fact}"
        for subject, fact in new - old
        if _is_demand(fact) and subject in subjects
    ]
    return sorted(gone + demanded)


def _is_demand(fact):
    return fact.startswith(REQUIRES)

"""Assign a record's keys to roles, by their names or by --columns, and list the unused ones."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pocketlm.data.readers import Record, read_records
from pocketlm.errors import UserError
from pocketlm.progress import logger

# The keys that have each role by default. All prompt keys that are present are joined, in this
# order. For any other role, the first key that is present applies.
DEFAULT_KEYS = {
    "messages": "messages conversations conversation".split(),
    "system": "system system_prompt system_message".split(),
    "history": ["history"],
    "prompt": "instruction prompt context question query problem input inputs".split(),
    "context": [],
    "answer": "output completion answer response solution target targets".split(),
    "reasoning": ["reasoning_content", "reasoning"],
    "chosen": ["chosen", "chosen_response"],
    "rejected": ["rejected", "rejected_response"],
    "tools": ["tools", "functions"],
    "label": "label kto_tag is_correct correct".split(),
    "text": ["text"],
    "ignore": [],
}
Roles = dict[str, list[str]]  # role -> keys


class RecordError(Exception):
    """A malformed record. The caller adds its source location."""


def parse_assignments(assignments: Sequence[str]) -> Roles:
    """Parse the value of --columns, such as ["prompt=title,body", "answer=reply"]."""
    assigned: Roles = {}
    for assignment in assignments:
        role, _, keys = assignment.lower().partition("=")
        if role not in DEFAULT_KEYS or not keys.strip():
            roles = ", ".join(DEFAULT_KEYS)
            raise UserError(f"--columns {assignment} is not ROLE=KEY; the roles are {roles}")
        names = [*assigned.get(role, []), *map(str.strip, keys.split(","))]
        assigned[role] = list(dict.fromkeys(names))
    return assigned


class Columns:
    """The roles of the keys, and what has been seen of them in the files of one command."""

    def __init__(self, assignments: Sequence[str] = ()) -> None:
        self.assigned = parse_assignments(assignments)
        self.assigned_keys = {key for keys in self.assigned.values() for key in keys}
        self.known_keys = self.assigned_keys.union(*DEFAULT_KEYS.values())
        self.seen_keys: set[str] = set()
        self.unused_keys: set[str] = set()
        self.skipped_count = 0
        self.logged_messages: set[str] = set()
        self.role_cache: dict[tuple[str, ...], Roles] = {}

    def read_records(
        self, path: Path, encoding: str, wrap_text: bool = False
    ) -> Iterator[tuple[str, Record]]:
        return read_records(
            path, encoding, self.known_keys, wrap_text=wrap_text, keep_nulls=True, log=self.log_once
        )

    def get_roles(self, record: Iterable[str]) -> Roles:
        """Return the keys of `record` that each role has, omitting roles that have none."""
        keys = tuple(record)
        if keys not in self.role_cache:
            self.seen_keys.update(keys)
            roles = {role: self.select_keys(role, keys) for role in DEFAULT_KEYS}
            self.role_cache[keys] = {role: found for role, found in roles.items() if found}
        return self.role_cache[keys]

    def select_keys(self, role: str, keys: Sequence[str]) -> list[str]:
        if role in self.assigned:
            return [key for key in self.assigned[role] if key in keys]
        found = [key for key in DEFAULT_KEYS[role] if key in keys and key not in self.assigned_keys]
        return found if role == "prompt" else found[:1]

    def check_assigned_keys_exist(self) -> None:
        required = self.assigned_keys - set(self.assigned.get("ignore", ()))
        if missing := sorted(required - self.seen_keys):
            found = ", ".join(sorted(self.seen_keys)) or "none"
            raise UserError(
                f'--columns names "{missing[0]}", which no record has; the keys are {found}'
            )

    def log_once(self, message: str) -> None:
        """Log each distinct `message` once, although a corpus is read several times."""
        if message not in self.logged_messages:
            self.logged_messages.add(message)
            logger.info(message)

    def report_unused(self) -> None:
        if self.unused_keys:
            self.log_once(f"Unused keys: {', '.join(sorted(self.unused_keys))}")

"""Load instruction and preference records, and split them for validation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeVar

from pocketlm.data.columns import Columns, RecordError
from pocketlm.data.conversations import SkippedRecord
from pocketlm.data.fields import Fields
from pocketlm.data.files import find_record_files
from pocketlm.data.layouts import ParsedRecord, parse_record
from pocketlm.errors import UserError
from pocketlm.progress import logger
from pocketlm.storage import hash_text

Item = TypeVar("Item")
MAX_VALIDATION_EXAMPLES = 200


def load_records(
    names: Sequence[str], encoding: str, columns: Columns, is_preference: bool = False
) -> list[ParsedRecord]:
    records: list[ParsedRecord] = []
    skipped: dict[str, list[str]] = defaultdict(list)  # reason -> source locations
    for path in find_record_files(names, log_skipped=True):
        record_types = set()
        for location, record in columns.read_records(path, encoding):
            fields = Fields(record, columns)
            record_types.add("chosen" in fields.declared_roles)
            try:
                if len(record_types) > 1:
                    raise RecordError("preference and plain records are mixed; separate them")
                records.append(parse_record(fields, location, is_preference))
            except SkippedRecord as reason:
                skipped[str(reason)].append(location)
                columns.skipped_count += 1
            except (RecordError, RecursionError) as error:
                raise UserError(f"{location}: {error}") from None
        if not record_types:
            raise UserError(f"{path} has no records; add some")
    if names:
        columns.check_assigned_keys_exist()
    total = len(records) + sum(map(len, skipped.values()))
    summaries = [
        f"{len(locations):,} of {total:,} records: {reason} (first: {locations[0]})"
        for reason, locations in skipped.items()
    ]
    if skipped and not records:
        raise UserError(
            f"nothing is left to train on after skipping {summaries[0]}; correct the data"
        )
    for summary in summaries:
        logger.warning(f"Skipped {summary}")
    columns.report_unused()
    return records


def hash_record(record: ParsedRecord) -> int:
    """Hash the content alone, so that the split depends on no template, tokenizer or file order."""
    return hash_text(repr((record.conversations, record.tools, record.text)))


def split_train_validation(
    items: Sequence[Item], hashes: Sequence[int], fraction: float
) -> tuple[list[Item], list[Item]]:
    """Hold out the items with the lowest hashes. Duplicates stay in one split."""
    counts = Counter(hashes)
    target = min(fraction * len(items), MAX_VALIDATION_EXAMPLES)
    held_out: set[int] = set()
    held_out_count = 0
    # Large groups of duplicates may leave the first pass far below the target.
    for limit in target, 2 * target:
        if held_out_count < target / 2 and target >= 1:
            for item_hash in sorted(counts.keys() - held_out):
                if held_out_count + counts[item_hash] <= min(limit, len(items) - 1):
                    held_out.add(item_hash)
                    held_out_count += counts[item_hash]
    training: list[Item] = []
    validation: list[Item] = []
    for item, item_hash in zip(items, hashes, strict=True):
        (validation if item_hash in held_out else training).append(item)
    return training, validation

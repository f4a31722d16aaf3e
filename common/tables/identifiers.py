"""Decides which columns of a table are identifiers, by their names and by their values.

An identifier names a person or a thing, such as a patient or an account. It is no input of the
model, and its values never leave a site. If its values repeat, the rows that share one belong
together, and must fall on the same side of the split into training and held-out rows.

These rules cannot recognize every identifier. `category_matching.py` protects the others like any
category: a name stays at its site unless another site has it too.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ..data.catalog import Indices
from ..errors import InputError
from ..settings import TableSettings
from ..settings.group import split_names
from .cell_syntax import normalize_key, number_to_text
from .table import Column, Table

# This many distinct values or fewer are no evidence that a column is an identifier or free text.
FEW_VALUES = 20
MAX_LABELS = 4  # A column `customer` with more values than this is not one of "new" and "regular".
MAX_CODES = 10  # A column `ward_id` with no more values than this holds codes, and groups no rows.
SMALL_SITE = 100  # With fewer rows than this, the values of any column may all differ by chance.
MAX_AMOUNT = 10_000  # Smaller numbers in `years at address` or `calls by phone` are amounts.

# The patterns for names are matched against `_split_words` of a column's name.
_PERSON = (
    "patient(in|e)?|paciente|paziente|subject|participant|respondent|proband|person|individual|"
    "customer|cliente?|kunde|user|member|employee|student|pupil|donor|borrower|applicant|"
    "policyholder|cardholder|resident|speaker|writer|author|player|animal"
)
_PERSON_PREFIX = f"{_PERSON}|patienten|kunden|pat|pt|u?subj|cust|emp|child|household|family|account"
_NUMBER = "no|nr|nbr|number|nummer|key|ref|reference|identifier|#"
PERSON = re.compile(_PERSON)
STAFF = re.compile("doctor|physician|surgeon|nurse|clinician|therapist|teacher")
PERSON_ID = re.compile(
    rf"(.* )?(({_PERSON_PREFIX}) ?(id|name|code|num|hash|initials|{_NUMBER})|mrn|ssn|uuid|guid)"
    rf"|(id|name) (of )?({_PERSON_PREFIX})|[pu]?id"
)
PERSON_NAME = re.compile(
    rf"name|(.* )?((first|last|sur|full|family|given|user|maiden|middle|nick|{STAFF.pattern}|"
    "mother|father|parent|spouse|partner|guardian|kin|carer|owner|contact)( s)? ?name)"
)
# These names only suggest an identifier or a note. The column's values decide.
OTHER_ID = re.compile(r".+ id|id .+")
CONTACT = re.compile(r"(.* )?(address|phone|e ?mail)")
NAME_OR_NOTE = re.compile(r"(.* )?(name|notes?|comments?)")
NUMBERED = re.compile(rf".+ (id|{_NUMBER})")
# Names such as `admission_type_id` and `week_no` number a kind or a time, and not a person.
KIND_OR_TIME = re.compile(
    r"(.* )?(type|kind|class|category|status|source|disposition|level|code|"
    rf"hour|day|week|month|year|visit(?! id)|round|cycle|trial|step|sequence) (id|{_NUMBER})"
)
# The keys of a column without a name, and of the row numbers that pandas and R save.
SAVED_INDEX = re.compile(r"column 1|unnamed\W* \d+(\.\d+)?|\.\.\.1|index|level_0|#")
YES_AND_NO = frozenset({"yes", "no", "y", "n", "true", "false"})
# A name with one of these endings marks an identifier only if all the values are distinct.
IDENTIFIER_SUFFIX = re.compile(r".*(id|no|nr|number|code|key)")

EMAIL_OR_HASH = re.compile(r"\S+@\S+\.\w+|[0-9a-fA-F-]{16,}")
SERIAL_NUMBER = re.compile(r"(\D*)(\d{4,}|0\d\d)[\d -]*")  # As in P007 and C-10023.
MIN_SERIAL_NUMBER = 1000
YEARS = 1800, 2100


class Evidence(IntEnum):
    """The reason why a column counts as an identifier, such as a patient number.

    Rows that share an identifier are kept together when the data is split. If several columns could
    serve for that, the one whose `Evidence` has the lowest number is preferred.
    """

    PERSON = 0  # Its name says that it identifies a person.
    OTHER = 1  # Its name or its values say that it identifies something.
    UNGROUPED = 2  # It is a note, a name or a row number.
    UNCLEAR = 3  # This site has too few values to tell, so a larger site may overrule it.


@dataclass(frozen=True)
class _Values:
    """The cells of one column at one site.

    Attributes:
        words: The distinct words.
        numbers: The numbers, in the order of their rows.
        codes: For each of the site's rows, the index of its distinct value, or -1 if it is missing.
    """

    words: list[str]
    numbers: NDArray[np.float64]
    codes: Indices

    @classmethod
    def of(cls, column: Column, rows: Indices) -> "_Values":
        numbers = column.numbers[rows]
        has_number = ~np.isnan(numbers)
        has_word = column.codes[rows] >= 0
        codes = np.full(len(rows), -1)
        used, codes[has_word] = np.unique(column.codes[rows][has_word], return_inverse=True)
        codes[has_number] = len(used) + np.unique(numbers[has_number], return_inverse=True)[1]
        return cls([column.words[code] for code in used], numbers[has_number], codes)

    @property
    def num_distinct(self) -> int:
        return int(self.codes.max(initial=-1)) + 1

    @property
    def num_cells(self) -> int:
        """The number of cells that are not missing."""
        return int(np.count_nonzero(self.codes >= 0))

    @property
    def num_repeats(self) -> int:
        """The number of cells whose value an earlier cell has too."""
        return self.num_cells - self.num_distinct


# The schema and the holdout both ask several times, and each answer reads the whole table.
_found: "WeakKeyDictionary[Table, dict[object, dict[str, Evidence]]]" = WeakKeyDictionary()


def find_identifiers(table: Table, rows: Indices, settings: TableSettings) -> dict[str, Evidence]:
    """Return the normalized names of the columns that hold identifiers, such as patient IDs.

    The target, the text, the site column and the columns in --categorical and --numeric never are.
    """
    exempt = [settings.target, settings.time, settings.text, settings.site_column]
    exempt += split_names(settings.categorical) + split_names(settings.numeric)
    exempt_keys = {normalize_key(name) for name in exempt if name}
    keys = [key for key in table.names if key not in exempt_keys]
    answers = _found.setdefault(table, {})
    question = hashlib.sha256(rows.tobytes()).digest(), *keys
    if question not in answers:
        judged = {key: _evidence(table, key, rows, keys) for key in keys}
        answers[question] = {key: each for key, each in judged.items() if each is not None}
    return answers[question]


def repeating_identifiers(table: Table, rows: Indices, settings: TableSettings) -> list[str]:
    """Return the identifier columns whose values repeat, such as a patient ID with many visits.

    They are given by their normalized names, starting with the best one to group the rows by.

    `rows` are all of one site's rows. Neither their order nor that of the columns matters.
    """
    ranked = []
    for key, evidence in find_identifiers(table, rows, settings).items():
        column = _parse(table, key) if evidence < Evidence.UNGROUPED else None
        values = _Values.of(column, rows) if column else None
        if values and values.num_repeats and values.num_distinct > 1:
            ranked.append((evidence, -values.num_distinct, key))
    return [key for *_, key in sorted(ranked)]


def holds_codes(name: str) -> bool:
    """Return whether a column's name, such as `ward_id`, suggests that its values are codes.

    Unless such a column turns out to be an identifier, its values are treated as categories.
    """
    return OTHER_ID.fullmatch(_split_words(name)) is not None


def _evidence(table: Table, key: str, rows: Indices, keys: list[str]) -> Evidence | None:
    """Return why a column seems to be an identifier, such as a patient ID, or else None.

    `keys` are the normalized names of all the columns that could be one.
    """
    name = _split_words(table.names[key])
    has_id_name = any(each.fullmatch(name) for each in (PERSON_ID, PERSON_NAME, OTHER_ID))
    has_text_name = any(each.fullmatch(name) for each in (CONTACT, NAME_OR_NOTE))
    has_person_name = any(each.fullmatch(name) for each in (PERSON, STAFF))
    is_saved_index = SAVED_INDEX.fullmatch(key)
    column = _parse(table, key)
    if not column:
        return Evidence.UNGROUPED if has_id_name or has_text_name or is_saved_index else None
    if _has_fractions(column.numbers[rows]):
        return Evidence.UNGROUPED if has_id_name else None
    has_telling_name = has_id_name or has_text_name or has_person_name or is_saved_index
    if not (has_telling_name or NUMBERED.fullmatch(name)) and _is_plainly_no_identifier(
        column, rows
    ):
        return None
    values = _Values.of(column, rows)
    words = map(normalize_key, values.words)
    if values.words and not len(values.numbers) and all(word in YES_AND_NO for word in words):
        return None

    def has_attribute() -> bool:
        # Job titles look like names too, and prices like account numbers. Only a person or a thing
        # also has attributes, such as an age, that are the same in each of its rows.
        others = (_parse(table, other) for other in keys if other != key)
        return any(other and _is_attribute(_Values.of(other, rows), values) for other in others)

    if PERSON_ID.fullmatch(name) or PERSON_NAME.fullmatch(name) or has_person_name:
        return _judge_person(name, values, may_be_flag=has_person_name or name.endswith(" no"))
    if has_id_name:
        return _judge_code(name, values, has_attribute)
    if has_text_name and (values.words or not (values.numbers < MAX_AMOUNT).all()):
        return _judge_text(name, values, has_attribute)
    if is_saved_index and (values.num_distinct > MAX_CODES or not values.num_repeats):
        return Evidence.UNGROUPED
    if _are_row_numbers(values):
        if IDENTIFIER_SUFFIX.fullmatch(name) or _are_long(values.numbers):
            return Evidence.UNGROUPED
        if _are_dense(values):
            return _by_site_size(values)
    if values.num_distinct <= MAX_CODES or KIND_OR_TIME.fullmatch(name):
        return None
    if _are_serial_words(values):
        return Evidence.OTHER
    may_be_owner = (
        NUMBERED.fullmatch(name) or _are_full_names(values) or _are_serial_numbers(values)
    )
    return Evidence.OTHER if may_be_owner and has_attribute() else None


def _judge_person(name: str, values: _Values, may_be_flag: bool) -> Evidence | None:
    """Decide whether a column with a name like `student` or `student_no` identifies people.

    Despite its name, it may hold only yes or no.
    """
    if may_be_flag and _are_labels(values):
        return None
    if PERSON_ID.fullmatch(name) or PERSON.fullmatch(name):
        return Evidence.PERSON
    return Evidence.OTHER if values.num_distinct > MAX_CODES else Evidence.UNGROUPED


def _judge_code(name: str, values: _Values, has_attribute: Callable[[], bool]) -> Evidence | None:
    """Decide whether a column such as `store_id` or `admission_type_id` is an identifier.

    It is not if it has only a few short codes, which are categories.
    """
    is_kind = KIND_OR_TIME.fullmatch(name)
    if values.num_distinct > MAX_CODES and not is_kind:
        return Evidence.OTHER
    if values.num_distinct < 2 or values.num_distinct > values.num_repeats:
        return Evidence.UNCLEAR
    if is_kind:
        return None
    are_serial = _are_serial_words(values) or (values.numbers >= MIN_SERIAL_NUMBER).any()
    if are_serial or (values.num_distinct > MAX_LABELS and has_attribute()):
        return Evidence.UNGROUPED
    return None


def _judge_text(name: str, values: _Values, has_attribute: Callable[[], bool]) -> Evidence | None:
    """Decide whether a column such as `drug_name`, `phone` or `notes` could identify a person.

    A column with only a few ordinary labels does not count as an identifier.
    """
    has_many = values.num_distinct > MAX_CODES
    if CONTACT.fullmatch(name):
        if has_many:
            return Evidence.OTHER
        if len(values.numbers) or any(re.search(r"[\d@]", word) for word in values.words):
            return Evidence.UNGROUPED
    elif name.endswith("name"):
        if _are_full_names(values) or (has_many and has_attribute()):
            return Evidence.UNGROUPED
    elif has_many:
        return Evidence.UNGROUPED
    return _by_site_size(values) if values.num_distinct > values.num_repeats else None


def _by_site_size(values: _Values) -> Evidence:
    """Decide whether a column of mostly unique values is an identifier, by its number of cells.

    With few cells, ordinary values can be unique by chance, so the result is `UNCLEAR`. Otherwise
    it is `UNGROUPED`: an identifier that is not used to group rows.
    """
    return Evidence.UNCLEAR if values.num_cells < SMALL_SITE else Evidence.UNGROUPED


def _is_plainly_no_identifier(column: Column, rows: Indices) -> bool:
    """Return whether a column is clearly no identifier, by a quick test that needs no sorting.

    That is so if it has only a few words or small numbers, which repeat.
    """
    if column.words:
        return len(column.words) <= MAX_CODES
    first = column.numbers[rows[:2000]]
    first = first[~np.isnan(first)]
    has_repeats = len(np.unique(first)) < 0.99 * len(first)
    return has_repeats and bool(first.min() < MIN_SERIAL_NUMBER)


def _split_words(name: str) -> str:
    """Return a column's name as lower-case words, so that PatientID becomes "patient id"."""
    spaced = re.sub(r"(?<=[a-z]{2})(?=[A-Z])|(?=#)", " ", name)
    return " ".join(re.findall(r"[^\W_]+|#", normalize_key(spaced)))


def _parse(table: Table, key: str) -> Column | None:
    """Return a parsed column, or None if it has a bad cell. That is an error only if used."""
    try:
        return table.column(key, cache=True)
    except InputError:
        return None


def _has_fractions(numbers: NDArray[np.float64]) -> bool:
    # The first rows decide most columns cheaply.
    return any((part % 1 > 0).any() for part in (numbers[:2000], numbers))


def _are_labels(values: _Values) -> bool:
    """Return whether a column has only a few plain words or digits, such as yes and no."""
    are_plain = all(word.replace("-", "").isalpha() for word in values.words)
    return values.num_distinct <= MAX_LABELS and are_plain and bool((values.numbers < 10).all())


def _are_row_numbers(values: _Values) -> bool:
    """Return whether a column of whole numbers has almost no repeats, as row numbers would.

    Up to 1% of the cells may be repeats, and a very short column never qualifies. This test alone
    does not show that the column is an identifier, since prices can be distinct too.
    """
    has_few_repeats = values.num_repeats <= values.num_cells // 100
    return not values.words and values.num_cells > FEW_VALUES and has_few_repeats


def _are_dense(values: _Values) -> bool:
    """Return whether a column's nearly unique whole numbers are packed as tightly as row numbers.

    That is so if they fill much of their range, or if random numbers in that range would repeat far
    more often. The second test also finds the row numbers of a table that was shuffled and then
    split among the sites.
    """
    numbers = values.numbers
    span = np.ptp(numbers) + 1
    max_average_gap = 10 if (np.diff(numbers) > 0).all() else 2
    # As in the birthday problem. Where 14 repeats are expected, none occur once in a million.
    expected_repeats = len(numbers) ** 2 / (2 * span)
    is_unlikely = expected_repeats > 14 + 5 * values.num_repeats
    return bool(span <= len(numbers) * max_average_gap or is_unlikely)


def _are_long(numbers: NDArray[np.float64]) -> bool:
    """Return whether whole numbers all have the same length of seven digits or more."""
    low, high = numbers.min(), numbers.max()
    have_same_length = len(number_to_text(low)) == len(number_to_text(high))
    return bool(low >= 1e6 and have_same_length and (numbers % 10).any())


def _are_serial_numbers(values: _Values) -> bool:
    """Return whether a column of whole numbers looks like serial numbers.

    The numbers must either all have the same length of seven digits or more, or be large and nearly
    consecutive. Numbers that could be dates, such as 20220315, do not count.
    """
    numbers = values.numbers
    if values.words:
        return False
    low, high = numbers.min(), numbers.max()
    if any(YEARS[0] <= low / scale and high / scale <= YEARS[1] for scale in (1, 100, 10_000)):
        return False  # As in 2022, 202203 and 20220315.
    are_nearly_consecutive = high - low < 2 * values.num_distinct
    return _are_long(numbers) or bool(low >= MIN_SERIAL_NUMBER and are_nearly_consecutive)


def _are_serial_words(values: _Values) -> bool:
    """Return whether all values are e-mail addresses or hashes, or one prefix with a number."""
    if len(values.numbers):
        return False
    if all(map(EMAIL_OR_HASH.fullmatch, values.words)):
        return True
    prefixes = set()
    for word in values.words:
        if not (match := SERIAL_NUMBER.fullmatch(word)):
            return False
        prefixes.add(match[1])
    return len(prefixes) == 1 and prefixes != {""}  # Without a prefix, they may be dates.


def _are_full_names(values: _Values) -> bool:
    """Return whether nearly all values are like "Ada Lovelace" or "Lovelace, Ada"."""

    def is_full_name(text: str) -> bool:
        parts = text.split()
        has_digit = any(map(str.isdigit, text))
        return 2 <= len(parts) <= 4 and not has_digit and (parts[0][0] + parts[-1][0]).isupper()

    return sum(map(is_full_name, values.words)) >= 0.9 * values.num_distinct


def _is_attribute(column: _Values, owner: _Values) -> bool:
    """Return whether a column is a property of the entities that the column `owner` identifies.

    For example, a birth year varies between patients, but is the same in all rows of one patient.
    """
    are_present = (column.codes >= 0) & (owner.codes >= 0)
    codes, owners = column.codes[are_present], owner.codes[are_present]
    value_of_owner = np.zeros(owner.num_distinct, np.int64)
    value_of_owner[owners] = codes
    if not len(codes) or (value_of_owner[owners] != codes).any():
        return False
    # A column that is nearly constant would pass by chance, and so would one with few repeats.
    is_uncommon = codes != np.bincount(codes).argmax()
    num_repeats = int(np.count_nonzero(is_uncommon)) - len(np.unique(owners[is_uncommon]))
    return num_repeats >= FEW_VALUES

"""Decides which columns of a table are identifiers, by their names and by their values.

An identifier names a person or a thing, such as a patient or an account. It is no input of the
model, and its values never leave a site. If its values repeat, the rows that share one belong
together, and must fall on the same side of the holdout.

These rules cannot recognize every identifier. `category_matching.py` protects the others like any
category: a name stays at its site unless another site has it too.
"""

import hashlib
import re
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
OTHER_ID = re.compile(
    r"(.* )?(id|address|phone|e ?mail)|id .*|((first|last|sur|full|family|given|user) ?)?name"
)
NUMBERED = re.compile(rf".+ (id|{_NUMBER})")
# Names such as `admission_type_id` and `week_no` number a kind or a time, and not a person.
KIND_OR_TIME = re.compile(
    r"(.* )?(type|kind|class|category|status|source|disposition|level|code|"
    rf"hour|day|week|month|year|visit(?! id)|round|cycle|trial|step|sequence) (id|{_NUMBER})"
)
# These are left out, but rows that share a value in them need not belong together.
NOTE_OR_ROW_NUMBER = re.compile(
    r"(.* )?((first|last|sur|full)?name|notes?|comments?)|index|unnamed \d+"
)
# A name with one of these endings marks an identifier only if all the values are distinct.
IDENTIFIER_SUFFIX = re.compile(r".*(id|no|nr|number|code|key)")

EMAIL_OR_HASH = re.compile(r"\S+@\S+\.\w+|[0-9a-fA-F-]{16,}")
SERIAL_NUMBER = re.compile(r"(\D*)(\d{4,}|0\d\d)[\d -]*")  # As in P007 and C-10023.
MIN_SERIAL_NUMBER = 1000
YEARS = 1800, 2100


class Evidence(IntEnum):
    """Why a column counts as an identifier. The lowest is the best reason to group rows by it."""

    PERSON = 0  # Its name says that it identifies a person.
    OTHER = 1  # Its name or its values say that it identifies something.
    UNGROUPED = 2  # It is a note or a row number, or has too few values to tell.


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
    def num_repeats(self) -> int:
        """The number of cells whose value an earlier cell has too."""
        return int(np.count_nonzero(self.codes >= 0)) - self.num_distinct


# The schema and the holdout both ask several times, and each answer reads the whole table.
_found: "WeakKeyDictionary[Table, dict[object, dict[str, Evidence]]]" = WeakKeyDictionary()


def find_identifiers(table: Table, rows: Indices, settings: TableSettings) -> dict[str, Evidence]:
    """Return the keys of the columns that are identifiers among one site's rows.

    The target, the text, the site column and the columns in --categorical and --numeric never are.
    """
    exempt = [settings.target, settings.text, settings.site_column]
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
    """Return the keys of the identifier columns whose values repeat, the best to group by first.

    `rows` are all of one site's rows. Neither their order nor that of the columns matters.
    """
    ranked = []
    for key, evidence in find_identifiers(table, rows, settings).items():
        column = _parse(table, key) if evidence is not Evidence.UNGROUPED else None
        values = _Values.of(column, rows) if column else None
        if values and values.num_repeats and values.num_distinct > 1:
            ranked.append((evidence, -values.num_distinct, key))
    return [key for *_, key in sorted(ranked)]


def _evidence(table: Table, key: str, rows: Indices, keys: list[str]) -> Evidence | None:
    """Return why a column is an identifier, or None. `keys` are all the candidate columns."""
    name = _split_words(table.names[key])
    # The key has no capitals to split at, so HasPhone is not taken for a phone number.
    plain_name = _split_words(key)
    has_id_name = bool(PERSON_ID.fullmatch(name) or OTHER_ID.fullmatch(plain_name))
    if not has_id_name and NOTE_OR_ROW_NUMBER.fullmatch(plain_name):
        return Evidence.UNGROUPED
    column = _parse(table, key)
    if not column or _has_fractions(column.numbers[rows]):
        return Evidence.UNGROUPED if has_id_name else None

    if has_id_name or PERSON.fullmatch(name) or STAFF.fullmatch(name):
        return _evidence_by_name(name, _Values.of(column, rows), has_id_name)
    if not NUMBERED.fullmatch(name) and _is_plainly_no_identifier(column, rows):
        return None
    values = _Values.of(column, rows)
    if not values.num_repeats and _are_row_numbers(name, values):
        return Evidence.UNGROUPED
    if values.num_distinct <= MAX_CODES or KIND_OR_TIME.fullmatch(name):
        return None
    if _are_serial_words(values) or name.endswith(" id"):
        return Evidence.OTHER
    # Job titles look like names too, and prices like account numbers. Only a person or a thing
    # also has attributes, such as an age, that are the same in each of its rows.
    if NUMBERED.fullmatch(name) or _are_full_names(values) or _are_serial_numbers(values):
        others = (_parse(table, other) for other in keys if other != key)
        if any(other and _is_attribute(_Values.of(other, rows), values) for other in others):
            return Evidence.OTHER
    return None


def _evidence_by_name(name: str, values: _Values, has_id_name: bool) -> Evidence | None:
    """Judge a column that is named like an identifier, or only after a person, as `patient` is."""
    may_be_flag = not has_id_name or name.endswith(" no")  # As in `student` and `student_no`.
    if may_be_flag and _are_labels(values):
        return None
    if PERSON_ID.fullmatch(name) or PERSON.fullmatch(name):
        return Evidence.PERSON
    if values.num_distinct > MAX_CODES and not KIND_OR_TIME.fullmatch(name):
        return Evidence.OTHER
    return Evidence.UNGROUPED


def _is_plainly_no_identifier(column: Column, rows: Indices) -> bool:
    """Return whether a column has few words or small numbers that repeat, without sorting it."""
    if column.words:
        return len(column.words) <= MAX_CODES
    first = column.numbers[rows[:2000]]
    first = first[~np.isnan(first)]
    return len(np.unique(first)) < len(first) and bool(first.min() < MIN_SERIAL_NUMBER)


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


def _are_row_numbers(name: str, values: _Values) -> bool:
    """Return whether whole numbers that are all distinct look like row numbers or phone numbers.

    Prices can be distinct too, so one more sign is needed: the column's name, a nearly consecutive
    range, or long numbers that all have the same length.
    """
    numbers = values.numbers
    if values.words or len(numbers) <= FEW_VALUES:
        return False
    max_average_gap = 10 if (np.diff(numbers) > 0).all() else 2
    are_nearly_consecutive = np.ptp(numbers) < len(numbers) * max_average_gap
    return bool(IDENTIFIER_SUFFIX.fullmatch(name) or are_nearly_consecutive or _are_long(numbers))


def _are_long(numbers: NDArray[np.float64]) -> bool:
    """Return whether whole numbers all have the same length of seven digits or more."""
    low, high = numbers.min(), numbers.max()
    have_same_length = len(number_to_text(low)) == len(number_to_text(high))
    return bool(low >= 1e6 and have_same_length and (numbers % 10).any())


def _are_serial_numbers(values: _Values) -> bool:
    """Return whether whole numbers are long, or large and nearly consecutive, and are no dates."""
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
    """Return whether a column varies, but is the same in all rows with one value of `owner`."""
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

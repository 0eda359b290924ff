"""Tells a unit, which leaves a value as it is, from a word that changes it: `5 kg` is 5, and `5 million` is not."""

import re

_MAGNITUDES = {
    word: factor
    for factor, words in {
        12: "dozen",
        10**2: "hundred 百",
        10**3: "thousand 千 тыс",
        10**4: "万 萬 만",
        10**5: "lakh",
        10**6: "million 百万 млн",
        10**7: "crore 千万",
        10**8: "亿 億 억",
        10**9: "billion млрд",
        10**12: "trillion",
    }.items()
    for word in words.split()
}
# Each unit's spellings, in the singular. A word of one or two letters is a unit only if it is here.
_UNITS: dict[str, str] = {
    spelling: spellings.split("|")[0]
    for spellings in re.findall(
        r"\S+",
        """m|meter|metre cm|centimeter|centimetre mm|millimeter|millimetre km|kilometer|kilometre dm nm
        in|inch|inche ft|foot|feet yd|yard mi|mile ha|hectare g|gram kg|kilogram mg|milligram lb|pound oz|ounce
        L|l|liter|litre ml|milliliter|millilitre cc s|sec|second ms min|minute h|hr|hour day week month yr|year
        °|deg|degree rad|radian C|celsius F|fahrenheit K|kelvin N|newton J|joule W|watt V|volt kj kw kwh hz pa ev mol
        kb mb gb dollar|usd cent euro|eur am pm 2|sq|square 3|cu|cubic per %""",
    )
    for spelling in spellings.split("|")
}
_MODIFIER = (
    r"(?:squared|cubed|factorial|half|halves|(?:third|four|fif|six|seven|eigh|nin|ten|hundred|thousand)(?:th)?s"
    r"|alpha|beta|gamma|theta|lambda|sigma|omega|phi|tau|grand"
    r"|(?:hundred|thousand|dozen|lakh|crore)s?|(?:m|b|tr|quadr)ill?i?[oó]n\w*|milliard\w*|mil|mio|bn|mn|tausend"
    r"|тыс\w*|млн|млрд|миллион\w*|миллиард\w*|below zero|or (?:more|less|fewer|so)|and a (?:half|third|quarter))\b"
    r"|[百千万萬亿億만억‰]+"
)
_NOT_IN_A_UNIT = re.compile(
    rf"(?<![A-Za-z])(?:{_MODIFIER}|(?:or|not|no|maybe|wrong|incorrect|plus|minus|negative|root|power|abcd?|xyz"
    r"|two|three|four|five|six|seven|eight|nine|ten|third|fourth|infinity|или)\b)|或",
    re.IGNORECASE,
)
_POWER = r"(?:\^(?:-?\d|\{-?\d\}))"
_LETTERS = r"[^\s\x00-@\[-`{-\x7f\u0370-\u03ff°]"  # with the vowel signs of Indic scripts, which `\w` lacks
_TAIL = re.compile(rf"(?:(?<=[\d}})\]])|(?<=\\pi))(?: ?[%°]|[ /]*+{_LETTERS}++\.?{_POWER}?)++$")
_KNOWN = "|".join(sorted((unit for unit in _UNITS if unit.isalpha() and unit != "in"), key=len, reverse=True))
# What still belongs to a number in the middle of a sentence.
SUFFIX = (
    rf"(?: ?[%°]|[ -]?(?i:{_MODIFIER})| ?[ap]\.m\b| (?!per\b)(?:{_KNOWN})s?\b(?:/[a-z]+| per (?:{_KNOWN})\b)?{_POWER}?"
    rf"| (?:ab|bc|xy|yz|abc|xyz)\b| [A-Za-z]+{_POWER}| [b-zB-HJ-Z](?![\w'.-])| [b-zB-HJ-Z](?=\.(?!\w)))"
)


def split(answer: str) -> tuple[str, int, frozenset[str]]:
    """Splits an answer into its value, the factor of a word like "million", and the words of its unit."""
    whole = answer, 1, frozenset[str]()
    tail = _TAIL.search(answer)
    if not tail or re.search(r"(?<![\\A-Za-z\d])[A-Za-z]", re.sub(" x 10| and ", "", answer[: tail.start()])):
        return whole  # after a variable, more letters are more variables
    body, text = answer[: tail.start()], tail[0].lower() if tail[0].strip() in ("AM", "PM") else tail[0]
    if text in ("st", "nd", "rd", "th"):
        return body, 1, frozenset()
    words = re.findall(
        rf"[%°]|-?\d|{_LETTERS}+", text.replace("/", " per ").replace(".", "").replace("mph", "mi per h")
    )
    factor = _MAGNITUDES.get(words[0].lower(), 1)
    words = words[factor != 1 :]
    if words and factor == 1 and words[0].isascii():
        is_glued, is_known = text[0].isalpha(), _canonical(words[0]) in _UNITS
        if (is_glued and len(words[0]) == 1 and words[0] not in "gL") or (
            not is_known and (is_glued or len(words[0]) < 3)
        ):
            return whole
    variables = [word for word in words if re.fullmatch("[b-z]", word) and word not in _UNITS]
    if variables or _NOT_IN_A_UNIT.search(" ".join(words)):
        return whole
    return body, factor, frozenset(map(_canonical, words))


def conflict(given: frozenset[str], gold: frozenset[str]) -> bool:
    """Returns whether the answers name different known units. One may leave out a part, but not a power."""
    given, gold = given.intersection(_UNITS), gold.intersection(_UNITS)
    return bool(given and gold) and (not (given <= gold or gold <= given) or bool((given ^ gold) & {"2", "3"}))


def _canonical(word: str) -> str:
    """Returns a known unit's first spelling. Case counts in a single letter: `5 M` is not 5 metres."""
    word = word.lower() if len(word) > 1 else word
    return _UNITS.get(word, _UNITS.get(word.removesuffix("s") if len(word) > 2 else word, word))

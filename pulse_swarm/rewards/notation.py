"""Brings the many ways to write the same mathematics, in Unicode, LaTeX and Markdown, to one spelling."""

import re
import unicodedata

_LETTER = r"[^\W\d_\u0370-\u03ff]"  # of any script but Greek, whose letters are symbols
# A word of prose, as opposed to a LaTeX command or a product of variables such as `2ab` or `xyz`.
WORD = re.compile(
    rf"(?<![\\{{A-Za-z\d])(?!(?:and|abcd?)\b)(?=[A-Za-z]{{0,5}}[AEIOUaeiou]|[A-Za-z]{{2}}y)[A-Za-z]{{3,}}"
    rf"|(?![A-Za-z]){_LETTER}+"
)

_COMMANDS = {
    "times": "\N{MULTIPLICATION SIGN}",
    "cdot": "·⋅",
    "div": "÷",
    "pm": "±",
    "mp": "∓",
    "sqrt": "√",
    "sqrt[3]": "∛",
    "pi": "π",
    "infty": "∞",
    "le": "≤⩽",
    "ge": "≥⩾",
    "ne": "≠",
    "approx": "≈",
    "cup": "\N{UNION}",
    "cap": "∩",
    "in": "∈",
    "emptyset": "∅",
}
_SYMBOLS = {symbol: f"\\{command} " for command, symbols in _COMMANDS.items() for symbol in symbols} | {
    "\N{MINUS SIGN}": "-",
    "\N{MODIFIER LETTER MINUS SIGN}": "-",
    "\N{HEAVY MINUS SIGN}": "-",
    "\N{FRACTION SLASH}": "/",
    "\N{DIVISION SLASH}": "/",
    "\N{ARABIC DECIMAL SEPARATOR}": ".",
    "\N{ARABIC THOUSANDS SEPARATOR}": ",",
    "\N{ARABIC PERCENT SIGN}": "%",
    "\N{IDEOGRAPHIC FULL STOP}": ". ",
    "\N{IDEOGRAPHIC COMMA}": ", ",
}
# What Unicode's compatibility form would run into the digit before it: 2³ is not 23.
_RAISED = [(re.compile("[⁰¹²³⁴-⁹⁺⁻ⁿ]+"), r"^{\g<0>}"), (re.compile("[₀-₉]+"), r"_{\g<0>}")]
_VULGAR_FRACTION = re.compile("(?<=\\d)(?=[¼-¾⅐-⅞])")
_STYLE = r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|bm|emph|underline)"
_SPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in [
        (r"<<[^<>\n]*+>>", ""),  # GSM8K's calculator
        (r"(?<=[\w)])\*\*(?=-?\d|\()(?<![A-Za-z]{2}\*\*)", "^"),
        (r"\*\*|`|\\\$|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])|\\! ?", ""),
        (r"(?<!\\)\\(?:[,;: ]|q?quad)|~|\t", " "),
        (r"\r\n?", "\n"),
        *[(_STYLE + r" ?\{([^{}]*+)\}", r" \1")] * 2,  # one may hold another
        (r"\\[dtc]frac", r"\\frac"),
        (r" ?\{, ?\} ?(?=\d{3}(?!\d))", ","),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"\\%| ?\bper ?cent\b", "%"),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree", "°"),
        (r"(?<![\\A-Za-z])(pi(?![A-Za-z])|sqrt|(?:sin|cos|tan|log|ln|exp)(?=\(|_| \d))", r"\\\1"),
        (r"\\sqrt ?(?:(\d+(?:\.\d+)?)|\(([^()]*+)\))", r"\\sqrt{\1\2}"),
        (r"\b(?:[Nn]egative|[Mm]inus|минус) (?=[$\d\\.])|[负負](?=\d)", "-"),
        (r"\+/-|(?<![\d)}])(?<![\d)}] )(?<!\b[a-z])(?<!\b[a-z] )\+-", r"\\pm "),
        (r" {2,}", " "),
    ]
]


def normalize(text: str) -> str:
    """Respells digits of any script as ASCII and symbols as LaTeX, and drops typesetting. Takes linear time."""
    if not text.isascii():
        for pattern, plain in _RAISED:
            text = pattern.sub(plain, text)
        text = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(" ", text)).replace(" \N{EM DASH} ", ", ")
        text = text.translate({ord(symbol): _respell(symbol) for symbol in set(text) if not symbol.isascii()})
    for pattern, plain in _SPELLINGS:
        text = pattern.sub(plain, text)
    return text.strip()


def bare(answer: str) -> str:
    """Strips a normalized answer of math delimiters, currency signs, line breaks and the full stop."""
    answer = " ".join(re.sub(r"\$|(?<!\\)\\[()\[\]]", "", answer).split())
    return answer.removesuffix(".").strip()


def _respell(symbol: str) -> str:
    if symbol.isdecimal():
        return str(int(symbol))
    dashes_currencies_and_invisibles = {"Pd": "-", "Sc": "", "Cf": ""}
    return _SYMBOLS.get(symbol, dashes_currencies_and_invisibles.get(unicodedata.category(symbol), symbol))

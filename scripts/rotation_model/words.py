# ruff: noqa: RUF001  (letters of other scripts are meant as such)
"""Words and numbers in many languages.

Which way is up shows in the shapes of letters and in how often each occurs, so the words need not form sentences.
"""

import collections
import functools

import numpy as np
import wordfreq

# How often each language is rendered, relative to the others.
LATIN = {"en": 36, "de": 4, "it": 4, "fr": 3, "es": 2, "ms": 1.5, "pt": 1, "nl": 1, "pl": 1, "cs": 1, "vi": 0.7}
LATIN |= {"tr": 0.6, "sv": 0.4, "fi": 0.4, "hu": 0.4}
OTHER_ALPHABETS = {"ru": 9, "uk": 1, "bg": 0.7, "el": 2}
SQUARE = {"ko": 7, "ja": 4, "zh": 4}
RIGHT_TO_LEFT = {"ar": 2.2, "fa": 0.8, "he": 1.5}
# These have no word list. Their consonants and vowels are given from the commonest, and `_` stands for no letter.
MADE_UP = {
    "Armenian": ("նրմկտւյսվցհլղթգդբշծ", "աոեիըէօ"),
    "Georgian": ("სრმლნდბვთგხშცკტქყზ", "აიეოუ"),
    "Gujarati": ("રનકમતવસપયલજછદહગથશબ", "ા_ેીંોુિ"),
    "Gurmukhi": ("ਰਸਦਨਕਹਤਲਮਵਪਜਗਬਚਣ", "ਾ_ੀੇਿੰੁੋ"),
    "Kannada": ("ರದನತಗಲಕವಯಸಮಳಬಪಹಡಟಣಚಜಶಷ", "_ಿುಾೆಂೇೂೊೀ"),
    "Telugu": ("నరలకతవమపసదయగచటడబశజ", "_ిాుంేోెీూ"),
    "Malayalam": ("നകതയരലപടവമസളറചണദ", "_ിു്ാംെോേ"),
    "Sinhala": ("නවයකරමතසලදපගහටබ", "_ි්ාුෙැේ"),
    "Thai": ("นรกมงอยลวดทสตหคบปพจขช", "า_่ั้ีิะืุูำ"),
    "Ethiopic": ("ንትውስአየርበመይልምተያለናችነደገማብከእ", "_"),
}
LANGUAGES = LATIN | OTHER_ALPHABETS | SQUARE | RIGHT_TO_LEFT | {"hi": 1.2, "bn": 0.6, "ta": 0.5}
LANGUAGES |= dict.fromkeys(MADE_UP, 0.3) | {"Thai": 0.7}
_MOST_WORDS = 20_000
# Each # becomes a digit, each A a capital, and each w a word.
_NUMBERS = "# ## ### #### ##### #.# ##.# #.## ##.## 0.## 0.00 #.00 ##.00 ##.#0 #,### ##,### 1## 19## 20## 1#.# 0.0## #0"
_CODES = "##/##/## ##.##.20## ##:## ##% $##.## (###) ###-#### AA-#### A## ########## -#.# (#) #. AAA w@w.com www.w.com"


def _made_up(consonants: str, vowels: str) -> dict[str, float]:
    rng = np.random.default_rng(0)

    def letter(letters: str) -> str:
        return letters[int(len(letters) * rng.random() ** 2)].strip("_")

    lengths = rng.choice([1, 2, 2, 3, 3, 4, 5], 5000)
    return {"".join(letter(consonants) + letter(vowels) for _ in range(length)): 1.0 for length in lengths}


@functools.cache
def _frequencies(language: str) -> dict[str, float]:
    if language in MADE_UP:
        return _made_up(*MADE_UP[language])
    return dict(collections.Counter(wordfreq.get_frequency_dict(language, "small")).most_common(_MOST_WORDS))


@functools.cache
def letters_of(language: str) -> str:
    """The letters that make up nearly all of a language's text, and that a font for it must have."""
    counts: collections.Counter[str] = collections.Counter()
    for word, frequency in _frequencies(language).items():
        for letter in word:
            if letter > "\u0250" or (language in LATIN and letter.isalpha()):
                counts[letter] += frequency
    letters, shares = zip(*counts.most_common(), strict=True)
    share = 0.97 if language in SQUARE else 0.993
    return "".join(letters[: np.searchsorted(np.cumsum(shares) / sum(shares), share) + 1])


@functools.cache
def _list(language: str, prose: bool) -> tuple[list[str], np.ndarray]:
    """Words, and the running sum of their chances. Headings and entries have fewer short, common words than prose."""
    letters = set(letters_of(language))
    known = {word: frequency for word, frequency in _frequencies(language).items() if letters.issuperset(word)}
    chances = np.array(list(known.values())) ** (0.9 if prose else 0.5)
    return list(known), np.cumsum(chances) / chances.sum()


def word(language: str, rng: np.random.Generator, *, prose: bool = False) -> str:
    """A word in lower case. The lists of Korean, Japanese and Chinese hold parts of words, so those are joined."""
    words, chances = _list(language, prose)
    parts = rng.integers(1, 4) if language in SQUARE else 1
    text = "".join(words[place] for place in np.searchsorted(chances, rng.random(parts) * chances[-1]))
    return text[:-1] + "ς" if text.endswith("σ") else text


def number_pattern(rng: np.random.Generator) -> str:
    return str(rng.choice((_NUMBERS if rng.random() < 0.7 else _CODES).split()))


def number(pattern: str, rng: np.random.Generator) -> str:
    """A number, date or code in the form of `pattern`."""
    if pattern.endswith(".com"):
        return f"{pattern[:-5].replace('w@', word('en', rng) + '@')}{word('en', rng)}.com"
    draws = {"#": "00112234556789", "A": "ABCDEFGHJKLMNPRSTUVW"}
    return "".join(draws[sign][rng.integers(len(draws[sign]))] if sign in draws else sign for sign in pattern)

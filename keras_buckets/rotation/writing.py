# ruff: noqa: RUF001  (letters of other scripts are meant as such)
"""Made-up words in many writing systems, and the fonts that can draw them.

Which way is up shows in the shapes of letters and in how often each occurs, so the words need not mean anything.
"""

import contextlib
import functools
import importlib.resources
import re
import string
from typing import NamedTuple

import numpy as np
from PIL import ImageFont


class Script(NamedTuple):
    """A writing system. Its letters are listed from the commonest, and `_` stands for no letter."""

    weight: float  # How often it is rendered, relative to the others.
    consonants: str
    vowels: str = "_"
    fonts: str = "other"  # A key of `_FONTS`.
    joiner: str = ""  # The sign that joins two consonants into a cluster, in scripts of India.
    right_to_left: bool = False
    may_be_vertical: bool = False


def _characters(encoding: str, first: int, last: int) -> str:
    """National encodings of East Asia keep their common characters together, in these rows of 94."""
    codes = (bytes((row, cell)) for row in range(first, last + 1) for cell in range(0xA1, 0xFF))
    return "".join(code.decode(encoding, "ignore") for code in codes)


_KANA = "のにはをたとがでてしいるなかもれらすうりっこあまくさきそんつけよだおわえめせどみちやンスルトイラクリ、。"
# The commonest characters are repeated, so that they are drawn as often as in real text.
_JAPANESE = _KANA * 100 + _characters("euc_jp", 0xB0, 0xCF)
_CHINESE = "的一是不了在人有中，。" * 50 + _characters("gb2312", 0xB0, 0xD7)
_KOREAN = "이다는의에을하고가지로한기서사은도를대자" * 150 + _characters("euc_kr", 0xB0, 0xC8)

LATIN = Script(7, "tnsrhldcmfpgwybvkxjqz", "eaoiu", "latin")
SCRIPTS = {
    "Latin": LATIN,
    "Latin with accents": Script(1.5, "nsrtlcdmpvgbkzfhqjčłñš", "eaiouéáàóíèäêü", "latin"),
    "Fraktur": Script(2, "nrſtdhlgcmbsfwkzvp", "eiauoäüö"),
    "typewriter": LATIN._replace(weight=3, fonts="typewriter"),
    "calligraphy": LATIN._replace(weight=1, fonts="other"),
    "handwriting": LATIN._replace(weight=4),
    "Greek": Script(2, "ντςσρκπμλδγθχφβξζψ", "αοειηυωάέίόὶὸῶῦἐἀήὰῖὁ", "greek"),
    "Cyrillic": Script(2, "нтсрвлкмдпгзбчйхжшцщф", "оеаиуяыьюэ", "cyrillic"),
    "Armenian": Script(0.3, "նրմկտւյսվցհլղթգդբշծ", "աոեիըէօ"),
    "Georgian": Script(0.3, "სრმლნდბვთგხშცკტქყზ", "აიეოუ"),
    "Hebrew": Script(1, "להרתבמשנםדעכחקפןסגזצטך", "_ויאה", right_to_left=True),
    "Arabic": Script(1.5, "لمنرتبهعدفةقسكحجشصطخذضزثغ", "_ايوأى", right_to_left=True),
    "Devanagari": Script(1, "करनसतहमलयपवदबजगचशथभटडखध", "ा_ेिींोुैू", joiner="्"),
    "Bengali": Script(0.6, "রনকবতমলসযপদহগজটশচছথখধ", "া_েিুোীং", joiner="্"),
    "Gujarati": Script(0.3, "રનકમતવસપયલજછદહગથશબ", "ા_ેીંોુિ", joiner="્"),
    "Gurmukhi": Script(0.2, "ਰਸਦਨਕਹਤਲਮਵਪਜਗਬਚਣ", "ਾ_ੀੇਿੰੁੋ"),
    "Kannada": Script(1, "ರದನತಗಲಕವಯಸಮಳಬಪಹಡಟಣಚಜಶಷ", "_ಿುಾೆಂೇೂೊೀ", joiner="್"),
    "Telugu": Script(0.6, "నరలకతవమపసదయగచటడబశజ", "_ిాుంేోెీూ", joiner="్"),
    "Tamil": Script(0.6, "கதபமரடலவனறளயசநணழங", "்_ுிாைெேோ"),
    "Malayalam": Script(0.4, "നകതയരലപടവമസളറചണദ", "_ിു്ാംെോേ", joiner="്"),
    "Sinhala": Script(0.2, "නවයකරමතසලදපගහටබ", "_ි්ාුෙැේ"),
    "Thai": Script(0.6, "นรกมงอยลวดทสตหคบปพจขช", "า_่ั้ีิะืุูำ"),
    "Ethiopic": Script(0.3, "ንትውስአየርበመይልምተያለናችነደገማብከእ"),
    "Japanese": Script(3, _JAPANESE, fonts="JP", may_be_vertical=True),
    "Chinese": Script(1, _CHINESE, fonts="SC", may_be_vertical=True),
    "Korean": Script(1, _KOREAN, fonts="KR"),
}
SQUARE_FONTS = ("JP", "SC", "KR")

# Unicode has whole alphabets in these styles for mathematics. Each number is the code of a capital A.
STYLED_ALPHABETS = {"Fraktur": 0x1D56C, "calligraphy": 0x1D4D0}

_KURINTO = ["kurinto/ttf/KurintoSans-Rg.ttf", "kurinto/ttf/KurintoSans-Rg.ttf", "kurinto/ttf/KurintoSans-Bd.ttf"]
_SANS = [f"source-sans/ttf/SourceSans3-{style}.ttf" for style in ("Regular", "It", "Bold")]
_SERIF = ["DejaVuSerif.ttf", "DejaVuSerif-Italic.ttf", "DejaVuSerif-Bold.ttf", "DejaVuSerifCondensed.ttf"]
_TIMES = ["LiberationSerif-Regular.ttf", "LiberationSerif-Italic.ttf"]
_MONO = [f"source-code/ttf/SourceCodePro-{style}.ttf" for style in ("Light", "Regular", "Medium")]
# A name with a folder lies in the package weblate-fonts. The others are used if this machine has them.
_FONTS = {
    "latin": [*_KURINTO[1:], *_SANS, *_SERIF, *_TIMES],
    "greek": [*_KURINTO[1:], *_SANS, *_SERIF],
    "cyrillic": [*_KURINTO[1:], *_SANS, *_SERIF, *_TIMES],
    "typewriter": [*_MONO, "DejaVuSansMono.ttf", "LiberationMono-Regular.ttf"],
    "other": _KURINTO,
    **{key: [f"kurinto/ttf/KurintoSans{key}-{style}.ttf" for style in ("Rg", "Rg", "Bd")] for key in SQUARE_FONTS},
}


@functools.cache
def font_files(key: str) -> list[str]:
    """The files of the fonts of this kind that can be found."""
    packaged, found = importlib.resources.files("weblate_fonts") / "static" / "weblate_fonts", []
    for name in _FONTS[key]:
        if "/" in name:
            found.append(str(packaged / name))
            continue
        with contextlib.suppress(OSError):
            found.append(str(ImageFont.truetype(name).path))
    return found


def _common_first(letters: str, count: int, rng: np.random.Generator) -> list[str]:
    chances = np.exp(-3.5 * np.arange(len(letters)) / len(letters))
    return [letters[number] for number in rng.choice(len(letters), count, p=chances / chances.sum())]


def made_up_words(name: str, count: int, rng: np.random.Generator) -> list[str]:
    """Words of one to four syllables, with some capitals, numbers and punctuation where the script has them."""
    script = SCRIPTS[name]
    if script.fonts in SQUARE_FONTS:
        return [script.consonants[number] for number in rng.integers(len(script.consonants), size=2 * count)]
    consonants = iter(_common_first(script.consonants, 8 * count, rng))
    vowels = iter(_common_first(script.vowels, 4 * count, rng))
    all_capitals = name not in (*STYLED_ALPHABETS, "handwriting", "Georgian") and rng.random() < 0.15

    def syllable() -> str:
        cluster = script.joiner + next(consonants) if rng.random() < 0.3 else ""
        return (next(consonants) + cluster + next(vowels)).replace("_", "")

    words = []
    for length, luck in zip(rng.choice([1, 1, 2, 2, 2, 3, 3, 4], count), rng.random(count), strict=True):
        word = "".join(syllable() for _ in range(length))
        if word.islower() and luck > 0.55:  # In an alphabet, a word may also begin with a vowel.
            word = word[::-1]
        if word.islower() and (all_capitals or luck < 0.17):  # Some Greek capitals get a loose accent.
            word = re.sub("[\u0300-\u036f]", "", word.upper() if all_capitals else word.capitalize())
        word = str(rng.integers(10 ** (length + 1))) if luck > 0.97 else word
        words.append(word + rng.choice([",", ".", ""], p=[0.07, 0.06, 0.87]))
    if name in STYLED_ALPHABETS:
        letters = string.ascii_uppercase + string.ascii_lowercase
        styled = {ord(letter): STYLED_ALPHABETS[name] + place for place, letter in enumerate(letters)}
        styled.update({ord(other): styled[ord(plain)] for other, plain in zip("ſäöüÄÖÜ", "faouAOU", strict=True)})
        return [word.translate(styled) for word in words]
    return words

"""Open fonts from Debian and from Fontsource, sorted by the kind of writing that they stand for."""

import functools
import json
import re
import subprocess
import tarfile
from pathlib import Path

from fontTools.ttLib import TTFont

# A name that begins with fonts- is a Debian package. The others are Fontsource's packages for npm.
KINDS = {
    "office": "fonts-liberation2 fonts-urw-base35 fonts-crosextra-carlito fonts-crosextra-caladea fonts-dejavu-core",
    "serif": """
        fonts-cmu fonts-ebgaramond fonts-linuxlibertine fonts-oldstandard fonts-paratype fonts-sil-charis fonts-junicode
        fonts-vollkorn fonts-cardo fonts-fanwood fonts-goudybookletter fonts-century-catalogue fonts-roboto-slab
        fonts-gfs-porson fonts-gfs-didot libre-baskerville libre-caslon-text libre-bodoni playfair-display merriweather
        lora cormorant-garamond im-fell-english im-fell-dw-pica im-fell-double-pica gelasio cinzel arvo bitter
    """,
    "sans": """
        fonts-open-sans fonts-lato fonts-roboto-unhinted fonts-cantarell fonts-league-spartan fonts-routed-gothic
        fonts-bebas-neue fonts-comic-neue fonts-comfortaa fonts-play montserrat raleway poppins oswald ubuntu inter
        libre-franklin josefin-sans jost anton archivo-narrow exo-2 fira-sans-condensed nunito michroma russo-one
    """,
    "typewriter": """
        fonts-courier-prime fonts-gnutypewriter fonts-ocr-a fonts-ocr-b fonts-anonymous-pro fonts-3270 fonts-compagnon
        special-elite cutive-mono cutive cousine ibm-plex-mono lekton xanh-mono
    """,
    "till": """
        fonts-terminus fonts-inconsolata fonts-hack fonts-pc vt323 doto dotgothic16 share-tech-mono ubuntu-mono
        roboto-mono pt-mono iosevka handjet
    """,
    "black letter": """
        fonts-gotico-antiqua fonts-blankenburg unifrakturmaguntia unifrakturcook pirata-one grenze-gotisch
        manufacturing-consent
    """,
    "hand": """
        fonts-dkg-handwriting fonts-breip fonts-femkeklaver fonts-kristi fonts-rufscript fonts-dancingscript
        fonts-joscelyn homemade-apple la-belle-aurore dawning-of-a-new-day cedarville-cursive zeyada meddon caveat
        reenie-beanie nothing-you-could-do mr-de-haviland herr-von-muellerhoff mrs-saint-delafield pinyon-script
        great-vibes allura sacramento bad-script marck-script neucha kalam indie-flower shadows-into-light rock-salt
        gochi-hand over-the-rainbow waiting-for-the-sunrise league-script monsieur-la-doulaise petit-formal-script
        lobster pacifico nanum-pen-script nanum-brush-script gaegu long-cang ma-shan-zheng zhi-mang-xing yomogi
    """,
    "world": """
        fonts-noto-core fonts-noto-cjk fonts-nanum fonts-baekmuk fonts-unfonts-core fonts-ipaexfont-mincho
        fonts-arphic-ukai fonts-arphic-uming fonts-wqy-microhei fonts-hosny-amiri fonts-sil-scheherazade fonts-kacst-one
        fonts-sil-ezra fonts-tlwg-norasi-ttf fonts-tlwg-garuda-ttf fonts-lohit-deva fonts-lohit-taml fonts-sarai
        do-hyeon black-han-sans
    """,
}
_FILE = re.compile(r".*\.(ttf|otf|ttc)|.*-(latin|cyrillic|korean|japanese|chinese-simplified)-[347]00-\w+\.woff")
# These draw other things than the letters that they list, or draw them too thin to print.
_UNFIT = re.compile(r"symbol|D050000L|initial|keyboard|math|hairline|(?<!no)thin|guides|Rashi", re.IGNORECASE)


def fetch(package: str, folder: Path) -> None:
    """Unpack a package into `folder`. Nothing is installed."""
    unfinished = folder.with_name(f"{folder.name}.partial")
    unfinished.mkdir(parents=True, exist_ok=True)
    run = functools.partial(subprocess.run, cwd=unfinished, check=True, stdout=subprocess.DEVNULL)
    if package.startswith("fonts-"):
        run(["apt-get", "download", "-qq", "-o", "APT::Sandbox::User=root", package])
        run(["dpkg", "-x", next(unfinished.glob("*.deb")).name, "."])
    else:
        run(["npm", "pack", "--silent", f"@fontsource/{package}"])
        with tarfile.open(next(unfinished.glob("*.tgz"))) as archive:
            archive.extractall(unfinished, filter="data")
    unfinished.rename(folder)


def files_of(package: str, work: Path) -> list[Path]:
    if not (folder := work / "fonts" / package).exists():
        fetch(package, folder)
    paths = (path for path in sorted(folder.rglob("*")) if not path.is_symlink())
    return [path for path in paths if _FILE.fullmatch(path.name) and not _UNFIT.search(path.name)]


def catalogue(work: Path, letters: dict[str, str]) -> dict[str, dict[str, list[list[str]]]]:
    """For each language and kind, the files of each package that have all of the language's `letters`."""
    if not (stored := work / "fonts" / "catalogue.json").exists():
        found: dict[str, dict[str, list[list[str]]]] = {language: {} for language in letters}
        for kind, packages in KINDS.items():
            for package in packages.split():
                has = {
                    str(path): TTFont(path, fontNumber=0, lazy=True).getBestCmap() or {}
                    for path in files_of(package, work)
                }
                for language, needed in letters.items():
                    if fit := [path for path in has if all(ord(letter) in has[path] for letter in needed)]:
                        found[language].setdefault(kind, []).append(fit)
        stored.write_text(json.dumps(found))
    return dict(json.loads(stored.read_text()))

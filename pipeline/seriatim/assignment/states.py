"""The United States' jurisdictions, so that `NY`, `n.y.` and `New York` are one place."""

import unicodedata

_LIST = (
    "AL Alabama,AK Alaska,AZ Arizona,AR Arkansas,CA California,CO Colorado,CT Connecticut,DE Delaware,"
    "DC District of Columbia,FL Florida,GA Georgia,HI Hawaii,ID Idaho,IL Illinois,IN Indiana,IA Iowa,"
    "KS Kansas,KY Kentucky,LA Louisiana,ME Maine,MD Maryland,MA Massachusetts,MI Michigan,MN Minnesota,"
    "MS Mississippi,MO Missouri,MT Montana,NE Nebraska,NV Nevada,NH New Hampshire,NJ New Jersey,"
    "NM New Mexico,NY New York,NC North Carolina,ND North Dakota,OH Ohio,OK Oklahoma,OR Oregon,"
    "PA Pennsylvania,RI Rhode Island,SC South Carolina,SD South Dakota,TN Tennessee,TX Texas,UT Utah,"
    "VT Vermont,VA Virginia,WA Washington,WV West Virginia,WI Wisconsin,WY Wyoming,AS American Samoa,"
    "GU Guam,MP Northern Mariana Islands,PR Puerto Rico,VI Virgin Islands"
)
NAMES = {place[:2]: place[3:] for place in _LIST.split(",")}
_CODES = {name.upper(): code for code, name in NAMES.items()}


def state_code(text: str) -> str:
    """The postal code. Any other place keeps its name, and needs a licence under that name."""
    place = " ".join(unicodedata.normalize("NFKC", text).upper().split())
    plain = place.replace(".", "")
    return plain if plain in NAMES else _CODES.get(plain, place)

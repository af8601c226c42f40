import pytest

from seriatim.io.cells import Kind
from seriatim.io.faults import Faults
from seriatim.io.format import FileFormat
from seriatim.io.tables import read_table

KINDS = {
    "policy_id": Kind.TEXT,
    "issue_date": Kind.DATE,
    "face_amount": Kind.NUMBER,
    "lapse_rate": Kind.NUMBER,
}


@pytest.fixture
def read():
    """Read a small in-force, raising on any fault."""

    def read(source, kinds=KINDS, **format):
        faults = Faults()
        table = read_table(
            source,
            kinds,
            label="in-force",
            required=["policy_id"],
            faults=faults,
            format=FileFormat(**format),
            id_column="policy_id",
        )
        faults.raise_if_any()
        return table

    return read


@pytest.fixture
def save(tmp_path):
    def save(content, name="block.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save

"""The stored form of a run does not change unless its format version does.

If one of these fails after a change to the engine, undo the effect on what is stored. Or else raise
FORMAT_VERSION, add a migration, and write a new sample beside the old one with write_stored_run.py.
"""

import json
import shutil
from dataclasses import fields, is_dataclass

import polars as pl
import pytest

import seriatim
from cluster.rig import summary_of
from run_folder.write_stored_run import SAMPLE, write_sample
from seriatim import InputError
from seriatim.inputs.basis import Basis
from seriatim.runs.schema import Manifest, StoredChunk, StoredFigures, StoredSegment, to_json
from seriatim.runs.stored_inputs import StoredBasis, StoredInforceFile, StoredInputs


def keys_of(value):
    return {key: keys_of(each) for key, each in value.items()} if isinstance(value, dict) else None


def outline(folder):
    """Return the names in a run folder that no model of the schema fixes."""
    manifest = json.loads((folder / "manifest.json").read_text())
    return {
        "files": sorted(manifest["files"]),
        "summary": keys_of(summary_of(folder) | {"defaults_used": None}),
        "manifest": {key: keys_of(manifest[key]) for key in ("settings", "execution", "control_totals")},
        "inputs": [(sorted(each), each["role"], each["location"]) for each in manifest["inputs"]],
        "rows": [chunk["input_hash"] for chunk in manifest["chunks"]],
        **{name: table_outline(folder / name) for name in manifest["files"] if name.endswith(".parquet")},
    }


def table_outline(path):
    table = pl.read_parquet(path)
    totals = table.select("basis", "segment", "measure").rows() if "coarse" in table.columns else None
    return table.schema, totals, sorted(pl.read_parquet_metadata(path).keys() - {"ARROW:schema"})


def test_a_new_run_is_stored_as_the_sample_was(tmp_path):
    write_sample(tmp_path / "run")
    assert outline(tmp_path / "run") == outline(SAMPLE)
    assert seriatim.verify(tmp_path / "run").largest_gap == 0


def test_the_samples_json_passes_through_the_engine_unchanged():
    manifest = (SAMPLE / "manifest.json").read_bytes()
    assert Manifest.from_json(json.loads(manifest)).to_json() == manifest

    basis = (SAMPLE / "inputs/basis.json").read_bytes()
    stored = StoredInputs(**json.loads(basis))
    inforce = [StoredInforceFile.of(file.extract_at(file.path)) for file in stored.inforce]
    again = StoredInputs(basis=stored.basis.load(Basis), inforce=inforce, written_to=stored.written_to)
    assert to_json(again) == basis


def unstored_fields(engine, stored):
    """Yield each field of an engine object, at any depth, that its stored form lacks."""
    if is_dataclass(engine):
        for name in (field.name for field in fields(engine)):
            if name in stored:
                yield from unstored_fields(getattr(engine, name), stored[name])
            else:
                yield f"{type(engine).__name__}.{name}"
    elif isinstance(engine, dict | tuple):
        for key in engine if isinstance(engine, dict) else range(len(engine)):
            yield from unstored_fields(engine[key], stored[key])


def test_no_field_of_the_engine_is_lost():
    """A field that is not stored would silently take its default when the run is opened."""
    run = seriatim.open_run(SAMPLE)
    extract = run.record.extracts()[0]
    file = StoredInforceFile.of(extract).model_dump(by_alias=True)
    lost = set(unstored_fields(extract, file | {"part": file, "reader": file}))
    for model, engine in [
        (StoredBasis, run.record.model.basis),
        (StoredSegment, run.manifest.segments["term"]),
        (StoredChunk, run.manifest.chunks[0]),
        (StoredFigures, run.filed.segments["term"]),
    ]:
        lost.update(unstored_fields(engine, model.model_validate(engine).model_dump(by_alias=True)))
    assert lost == {
        "Part.separator",
        "Plan.is_valid",
        "Reader.file",
    }  # Only the check of the inputs reads these.


@pytest.mark.parametrize(
    "sample", sorted(SAMPLE.parent.glob("stored_run_format_*")), ids=lambda path: path.name
)
def test_each_sample_verifies_and_is_projected_again(sample):
    verified = seriatim.verify(sample, recompute=True, progress=False)
    assert (verified.recomputed, verified.digest) == (2, summary_of(sample)["digest"])


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "run") / "manifest.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps({"format": "seriatim-run", "format_version": manifest["format_version"] + 1}))
    with pytest.raises(InputError, match="written by a later release"):
        seriatim.open_run(path.parent)

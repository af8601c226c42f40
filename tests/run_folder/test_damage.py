"""Damaged files, a full disk, and an in-force that changes under a run."""

import os

import pytest

import seriatim
from cluster.rig import CHUNKS, change_policy, contents, fill, flip_a_bit
from seriatim import InputError, RunError
from seriatim.projection.totals import labels_of


def test_damaged_checkpoints_are_projected_again(value, out, digest):
    value()
    truncated, flipped, emptied, swapped, other = sorted(out.glob("chunks/*"))[:5]
    os.truncate(truncated, truncated.stat().st_size // 2)
    flip_a_bit(flipped)
    emptied.write_bytes(b"")
    swapped.write_bytes(other.read_bytes())
    run = value()
    assert (run.digest, run.chunks["computed"]) == (digest, 4)
    assert seriatim.verify(out).digest == digest


def test_a_flip_anywhere_in_a_checkpoint_shows(value, out):
    value(chunk_rows=None)
    content = (out / "chunks/chunk_000000.parquet").read_bytes()
    assert labels_of(content)
    for at in range(len(content)):
        assert labels_of(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]) is None


def test_a_checkpoint_damaged_during_the_run_is_never_added(value, out, events, digest):
    events.at("chunk computed", 1, lambda: flip_a_bit(next(out.glob("chunks/chunk_*"))))
    with pytest.raises(RunError, match=r"chunk_0000\d\d.parquet was lost or damaged"):
        value()
    assert value().digest == digest


@pytest.mark.parametrize("kept_bytes", [None, 0, 500], ids=["missing", "empty", "truncated"])
def test_a_damaged_manifest_can_be_overwritten(kept_bytes, value, out, digest):
    value()
    manifest = out / "manifest.json"
    manifest.unlink() if kept_bytes is None else os.truncate(manifest, kept_bytes)
    with pytest.raises(InputError, match=r"manifest.json is (damaged|missing).*--overwrite"):
        value()
    run = value(overwrite=True)
    assert (run.digest, run.chunks["reused"]) == (digest, CHUNKS)


@pytest.mark.parametrize("how", ["changed", "truncated", "removed"])
def test_the_inforce_is_rewritten_mid_run(how, value, valuation, events, digest):
    inforce = valuation.with_name("inforce.parquet")
    original = inforce.read_bytes()

    def rewrite():
        if how == "changed":
            return change_policy(valuation, 115)
        inforce.unlink()
        return how == "truncated" and inforce.write_bytes(original[:1000])

    events.at("chunk computed", 3, rewrite)
    with pytest.raises(RunError, match=r"Chunk \d+ .* the in-force has changed since it was checked"):
        value(workers=1)
    inforce.write_bytes(original)
    run = value()
    assert run.digest == digest
    assert run.chunks["reused"] >= 3


@pytest.mark.parametrize("after_chunks", [3, CHUNKS])
def test_the_disk_fills_up(after_chunks, small_disk, value, events, digest):
    out = small_disk / "run"
    events.at("chunk computed", after_chunks, lambda: fill(small_disk))
    with pytest.raises(RunError, match=r"the disk is full\.\nFinished chunks are kept"):
        value(out=out, workers=1)
    kept = len(list(out.glob("chunks/*")))  # A worker may have written the next few already.
    assert kept >= after_chunks
    assert set(contents(out)) == {"manifest.json", *(f"chunks/chunk_{n:06}.parquet" for n in range(kept))}
    fill(small_disk)
    with pytest.raises(InputError, match=r"needs up to .* which has 0\.0 MB free"):
        value(out=out)
    (small_disk / "ballast").unlink()
    run = value(out=out)
    assert (run.digest, run.chunks["reused"]) == (digest, kept)


def test_a_limit_on_file_size_stands_in_for_a_full_disk(processes, value, valuation, out, digest):
    status, said = processes.value(valuation, out, inside=("sh", "-c", 'ulimit -f 8; exec "$@"', "sh")).end()
    assert status == 1
    assert said.startswith(f"Could not write {out}/manifest.json")
    assert value().digest == digest

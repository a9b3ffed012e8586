"""Which manifests a command may replace."""

import gzip
import os
import shutil
from pathlib import Path

import pytest
from lhotse.utils import fastcopy

from lhotse_chunkstore import ManifestError, MigrationError, migrate
from lhotse_chunkstore.manifests.writer import OutputGuard, write_manifest

from ..support.archives import damage
from ..support.cuts import feature_cuts
from ..support.manifests import cli, lines, save

COMMANDS = {
    "migrate": "migrate {} {} store",
    "relocate": "relocate {} {} --from / --to /moved --no-check",
    "sound": "verify {} --sound {}",
}


def command(name, manifest, output, *options, status=0):
    return cli(*COMMANDS[name].format(manifest, output).split(), *options, status=status)


def ids(path):
    return [line["id"] for line in lines(Path(path))]


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    "victim", ["other cuts", "another job's output", "no features", "another backend", "MFCCs", "notes"]
)
def test_an_unrelated_manifest_is_replaced_only_when_asked(tmp_path, cuts, name, victim):
    if victim == "notes":
        Path("out.jsonl").write_text("to do")
    elif victim == "no features":
        save("out.jsonl", [fastcopy(cut, features=None) for cut in cuts])
    elif victim == "MFCCs":
        mfccs = feature_cuts(tmp_path / "store/a", "chunkstore", [100, 110, 120, 130], bins=13)
        save("out.jsonl", [fastcopy(cut, features=fastcopy(cut.features, type="kaldi-mfcc")) for cut in mfccs])
    elif victim == "another backend":
        save("out.jsonl", feature_cuts(tmp_path / "old/a", "lilcom_chunky", [100, 110, 120, 130]))
    else:
        save("out.jsonl" if victim == "other cuts" else "dev.jsonl", feature_cuts(tmp_path / "dev", "chunkstore", [50]))
        if victim != "other cuts":
            command(name, "dev.jsonl", "out.jsonl")
    before, files = Path("out.jsonl").read_bytes(), sorted(tmp_path.rglob("*"))
    assert "--overwrite" in command(name, "cuts.jsonl", "out.jsonl", status=2).output
    assert Path("out.jsonl").read_bytes() == before and sorted(tmp_path.rglob("*")) == files
    command(name, "cuts.jsonl", "out.jsonl", "--overwrite")
    assert ids("out.jsonl") == ids("cuts.jsonl")


@pytest.mark.parametrize("name", COMMANDS)
def test_a_rerun_and_an_updated_input_need_no_flag(tmp_path, cuts, name):
    more = feature_cuts(tmp_path / "data/b", "chunkstore", [50] * 9)
    for version in (cuts, cuts, [*more, *cuts[1:]], more):
        command(name, save("cuts.jsonl", version), "out.jsonl")
        assert ids("out.jsonl") == ids("cuts.jsonl")
    command(name, save("other.jsonl", more[1:]), "out.jsonl", status=2)


@pytest.mark.parametrize("name", COMMANDS)
def test_an_output_that_would_be_the_same_needs_no_flag_whoever_wrote_it(cuts, name):
    command(name, "cuts.jsonl", "out.jsonl")
    Path("copy.jsonl").write_bytes(Path("out.jsonl").read_bytes())
    command(name, "cuts.jsonl", "copy.jsonl")
    assert Path("copy.jsonl").read_bytes() == Path("out.jsonl").read_bytes()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_rerun_keeps_the_permissions_of_its_output(cuts, name):
    command(name, "cuts.jsonl", "out.jsonl")
    os.chmod("out.jsonl", 0o640)
    command(name, save("cuts.jsonl", cuts[1:]), "out.jsonl")
    assert len(ids("out.jsonl")) == 3 and os.stat("out.jsonl").st_mode & 0o777 == 0o640


def test_migrate_knows_its_own_output_and_no_other(tmp_path, cuts):
    command("migrate", "cuts.jsonl", "out.jsonl")
    cli("migrate", "cuts.jsonl", "out.jsonl", "second", "--recompress", status=2)
    cli("migrate", "cuts.jsonl", "out.jsonl", "second", "--recompress", "--overwrite")
    save("cuts.jsonl", feature_cuts(tmp_path / "all-new", "numpy_files", [50]))
    cli("migrate", "cuts.jsonl", "out.jsonl", "second")
    save("out.jsonl", cuts)
    cli("migrate", "cuts.jsonl", "out.jsonl", "second", "--dry-run", status=2)
    with pytest.raises(ManifestError, match="neither what this command would write"):
        migrate("cuts.jsonl", "out.jsonl", "second")
    assert migrate("cuts.jsonl", "out.jsonl", "second", overwrite=True).reused == 1


def test_swapped_arguments_do_not_replace_the_original(cuts):
    cli("migrate", "cuts.jsonl", "coarse.jsonl", "store", "--recompress", "--tick-power", -2)
    cli("migrate", "coarse.jsonl", "cuts.jsonl", "second", status=2)


def test_an_output_that_uses_the_folders_own_archive_can_be_written_again(cuts):
    for _ in range(2):
        assert "4 already there" in cli("migrate", "cuts.jsonl", "out.jsonl", "data").stdout
        os.remove("data/.migration.sqlite")


def test_a_subset_that_a_glob_names_second_is_kept(cuts):
    command("migrate", "cuts.jsonl", save("cuts_small.jsonl", cuts[:2]), status=2)
    assert len(ids("cuts_small.jsonl")) == 2


def test_a_run_in_which_no_cut_survives_writes_nothing(cuts):
    command("migrate", "cuts.jsonl", "out.jsonl")
    command("sound", "cuts.jsonl", "sound.jsonl")
    shutil.rmtree("data")
    shutil.rmtree("store")
    for output in ("out.jsonl", "other.jsonl"):
        with pytest.raises(MigrationError, match="none of its 4 cuts.*a.lcs"):
            migrate("cuts.jsonl", output, "store", skip_errors=True)
    assert "was not written" in command("sound", "cuts.jsonl", "sound.jsonl", "--bad", "bad.jsonl", status=1).stdout
    Path("cuts.jsonl").write_text("")
    command("migrate", "cuts.jsonl", "out.jsonl", status=2)
    assert len(ids("out.jsonl")) == len(ids("sound.jsonl")) == len(ids("bad.jsonl")) == 4
    assert not list(Path().glob("*other*"))


def test_the_list_of_bad_cuts_empties_after_a_repair(cuts):
    shutil.copy("data/a.lcs", "backup")
    damage("data/a.lcs", cuts[1].features.storage_key)
    cli("verify", "cuts.jsonl", "--bad", "bad.jsonl", status=1)
    os.replace("backup", "data/a.lcs")
    cli("verify", "cuts.jsonl", "--bad", "bad.jsonl")
    assert ids("bad.jsonl") == []


def test_the_whole_lines_of_a_cut_off_gzip_file_are_saved(cuts):
    text = Path("cuts.jsonl").read_bytes()
    Path("cut.jsonl.gz").write_bytes(gzip.compress(text, 0)[:-50])
    for _ in range(2):
        assert "it is cut off" in command("sound", "cut.jsonl.gz", "sound.jsonl", status=1).stdout
        assert ids("sound.jsonl") == ids("cuts.jsonl")[:3]
    assert "verify --sound" in command("migrate", "cut.jsonl.gz", "out.jsonl", "--skip-errors", status=2).output


def test_two_writers_of_one_manifest_do_not_share_a_temporary_file(tmp_path):
    path = tmp_path / "out.jsonl"
    with write_manifest(OutputGuard(str(path), None, True)) as first:
        first({"id": "first"})
        with write_manifest(OutputGuard(str(path), None, True)) as second:
            second({"id": "the second, and longer"})
        assert ids(path) == ["the second, and longer"]
    assert ids(path) == ["first"] and os.listdir(tmp_path) == ["out.jsonl"]

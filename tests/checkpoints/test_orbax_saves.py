"""An Orbax save replaces its own checkpoint whole or not at all, and nothing else."""

import errno
import os
import shutil
import subprocess
import sys
import threading

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from helpers import FIXTURES, close, normal, refuses
from safetensors.numpy import save_file

import bridge
from bridge._checkpoints.orbax import publishing, staging

OLD_RELEASES = FIXTURES / "old_orbax"
OLD = {"w": normal(0, 32, 32), "gone": normal(1, 3)}
NEW = {"w": normal(2, 32, 32), "b": normal(3, 32)}


def restored(path, target=None):
    return ocp.Checkpointer(ocp.StandardCheckpointHandler()).restore(path, target)


def contents(folder):
    """Every file with its bytes, and every folder."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


def add_files(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


@pytest.fixture(params=["alone", "among other files"])
def run(request, tmp_path):
    """A checkpoint. One that is alone is swapped whole, and the other file by file."""
    bridge.save(path := tmp_path / "run", OLD)
    if request.param != "alone":
        add_files(path, "notes.txt")
    return path


def test_a_save_keeps_what_it_did_not_write(tmp_path):
    bridge.save(run := tmp_path / "run", OLD)
    own = {name for name, data in contents(run).items() if data and "d/" in name}
    bridge.save(run / "best", OLD)
    names = ["notes.txt", ".hidden", "d/mine", "ocdbt.process_0/log", "array_metadatas/x", "w/0.0"]
    add_files(run, *names)
    (run / "empty").mkdir()
    (run / "link").symlink_to("best")
    best = contents(run / "best")
    with open(run / "log", "w") as log:
        bridge.save(run, NEW)
        log.write("still open")
    close([dict(bridge.load(run)), restored(run)], [NEW, NEW], 0)
    assert contents(run / "best") == best
    assert [(run / name).read_text() for name in names] == names
    assert (run / "empty").is_dir() and (run / "link").is_symlink()
    assert (run / "log").read_text() == "still open"
    assert own and not own & contents(run).keys()
    assert os.listdir(tmp_path) == ["run"]


def test_a_save_leaves_nothing_of_the_old_checkpoint(run, tmp_path):
    run.chmod(0o750)
    bridge.save(run, NEW)
    bridge.save(fresh := tmp_path / "fresh", NEW)
    assert set(os.listdir(run)) - {"notes.txt"} == set(os.listdir(fresh))
    assert sorted(os.listdir(tmp_path)) == ["fresh", "run"]
    assert run.stat().st_mode & 0o777 == 0o750
    close(restored(run), NEW, 0)


@pytest.mark.parametrize("old", ["0.2.7/zarr", "0.2.7/ocdbt", "0.5.20/mixed", "0.5.20/zarr3"])
def test_a_save_over_an_old_layout(old, tmp_path):
    shutil.copytree(OLD_RELEASES / old, run := tmp_path / "run")
    add_files(run, "net/mine")
    bridge.save(run, NEW)
    close([dict(bridge.load(run)), restored(run)], [NEW, NEW], 0)
    assert (run / "net/mine").is_file()
    assert not (run / "checkpoint").exists() and not list(run.rglob(".zarray"))


def test_a_save_refuses_a_folder_that_is_no_checkpoint(tmp_path):
    with ocp.CheckpointManager(tmp_path / "manager") as manager:
        manager.save(1, args=ocp.args.StandardSave(OLD))
    add_files(tmp_path, "table/_METADATA", "file")
    before = contents(tmp_path)
    for name in ("manager", "table", "file"):
        with refuses("not an Orbax checkpoint", OSError):
            bridge.save(tmp_path / name, NEW)
    with refuses("a step with items of its own: default", OSError):
        bridge.save(tmp_path / "manager/1", NEW)
    assert contents(tmp_path) == before
    bridge.save(tmp_path / "manager/1/default", NEW)
    with ocp.CheckpointManager(tmp_path / "manager") as manager:
        close(manager.restore(1, args=ocp.args.StandardRestore(NEW)), NEW, 0)


def test_a_save_refuses_to_leave_a_file_that_orbax_would_misread(run):
    bridge.save(run / "checkpoint", OLD, format="msgpack")
    before = contents(run)
    with refuses("'checkpoint' in it is no part", OSError):
        bridge.save(run, NEW)
    assert contents(run) == before


def test_a_save_to_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for tree in (OLD, NEW):
        bridge.save(".", tree)
        close(dict(bridge.load(".")), tree, 0)


@pytest.mark.parametrize("name", ["layers=[64,64]/run", "a*b?/[x]", "é #%20 {a}/run"])
def test_a_save_under_any_name(name, tmp_path):
    keyed = {**NEW, "key": jax.random.key(3, impl="rbg")}
    bridge.save(path := tmp_path / name, OLD)
    bridge.save(path, keyed)
    close(bridge.load(path, into=keyed), keyed, 0)
    bridge.save(path, NEW)
    close(restored(path, NEW), NEW, 0)


@pytest.mark.parametrize("lost", ["manifest.ocdbt", "ocdbt.process_0/d/*"])
def test_a_staged_copy_that_cannot_be_read_replaces_nothing(lost, run, tmp_path, monkeypatch):
    finish = staging.Staging.finish

    def finish_and_lose(self, folder, advance):
        finish(self, folder, advance)
        for file in folder.glob(lost):
            file.write_bytes(bytes(file.stat().st_size))

    before = contents(tmp_path)
    monkeypatch.setattr(staging.Staging, "finish", finish_and_lose)
    with refuses("could not be read back", OSError):
        bridge.save(run, NEW)
    assert contents(tmp_path) == before


def test_a_save_is_on_disk_before_it_replaces(run, monkeypatch):
    synced, fsync = {}, os.fsync

    def recording(descriptor):
        is_replaced = b"gone" not in (run / "_METADATA").read_bytes()
        synced.setdefault(os.fstat(descriptor).st_ino, set()).add(is_replaced)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", recording)
    bridge.save(run, NEW)
    files = [path for path in run.rglob("*") if path.is_file() and path.name != "notes.txt"]
    assert all(False in synced[file.stat().st_ino] for file in files)
    renamed_in = run if (run / "notes.txt").exists() else run.parent
    assert True in synced[renamed_in.stat().st_ino]


class Faults:
    """Calls `action` before each call that publishing makes to change the disk or to sync it."""

    def __init__(self, monkeypatch, action):
        self.is_on, lock = False, threading.RLock()

        def watched(call):
            def wrapper(*arguments, **options):
                with lock:
                    if self.is_on:
                        self.is_on = False
                        try:
                            action()
                        finally:
                            self.is_on = True
                    return call(*arguments, **options)

            return wrapper

        for name in ("rename", "replace", "unlink", "fsync", "mkdir", "rmdir"):
            monkeypatch.setattr(os, name, watched(getattr(os, name)))

    def publish(self, staged, final):
        self.is_on = True
        try:
            publishing.publish(staged, final)
        finally:
            self.is_on = False


@pytest.mark.filterwarnings("ignore:.*is saved, but")
def test_a_failure_at_any_step_changes_nothing(run, tmp_path, monkeypatch):
    bridge.save(new := tmp_path / "new", NEW)
    before, left = contents(run), 0

    def fail_in_time():
        nonlocal left
        left -= 1
        if left == -1:
            raise OSError(errno.ENOSPC, "No space left on device")

    faults = Faults(monkeypatch, fail_in_time)
    for step in range(200):
        shutil.copytree(new, staged := tmp_path / f"{step}.tmp" / "new")
        left = step
        try:
            faults.publish(staged, run)
            break
        except OSError:
            assert contents(run) == before
    assert step > 10
    close(restored(run), NEW, 0)


def test_a_kill_at_any_step_leaves_one_whole_checkpoint(run, tmp_path, monkeypatch):
    bridge.save(staged := tmp_path / "staging.tmp" / "new", NEW)
    states = []

    def keep_what_a_kill_would_leave():
        if not states or contents(run) != contents(states[-1]):
            states.append(shutil.copytree(run, tmp_path / "states" / str(len(states))))

    Faults(monkeypatch, keep_what_a_kill_would_leave).publish(staged, run)
    loaded = [dict(bridge.load(state)) for state in states]
    is_new = ["b" in tree for tree in loaded]
    assert is_new == sorted(is_new) and not is_new[0] and is_new[-1]
    close(loaded, [NEW if new else OLD for new in is_new], 0)
    bridge.save(last_old := states[is_new.index(True) - 1], NEW)  # The next save tidies up.
    close(restored(last_old), NEW, 0)
    assert sorted(os.listdir(last_old)) == sorted(os.listdir(run))


WITHOUT_PERMISSION = """
import os, pathlib, sys, tempfile, numpy as np, bridge
def contents(folder):
    return {p: p.is_file() and p.read_bytes() for p in folder.rglob("*")}
def save(path, value):
    bridge.save(path, {"w": np.full(4096, value) * np.arange(4096)})
with tempfile.TemporaryDirectory() as warm:  # Every import happens before the user changes.
    save(warm + "/a", 0), save(warm + "/a", 0), open(warm + "/a/x", "w"), save(warm + "/a", 0)
if os.getuid() == 0:
    os.setuid(65534)
with tempfile.TemporaryDirectory() as top:
    save(run := pathlib.Path(top, "run"), 1)
    before = contents(run.parent)
    for locked in (run, run / "d", run / "ocdbt.process_0"):
        locked.chmod(0o555)
        try:
            save(run, 2)
            sys.exit(f"saved into {locked}")
        except bridge.BridgeError as error:
            assert "Permission denied" in str(error), error
        locked.chmod(0o755)
        assert contents(run.parent) == before, locked
    run.parent.chmod(0o555)
    save(run, 3)
    assert bridge.load(run)["w"][1] == 3 and not list(run.glob(".*"))
"""


def test_a_save_without_permission_changes_nothing():
    result = subprocess.run([sys.executable, "-c", WITHOUT_PERMISSION], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()


def test_saves_at_one_time_leave_one_of_them(run, tmp_path):
    trees = [{"w": normal(i, 32, 32), f"only{i}": normal(i, 2)} for i in range(4)]
    threads = []
    for i, tree in enumerate(trees):
        bridge.save(staged := tmp_path / f"{i}.tmp" / "new", tree)
        threads.append(threading.Thread(target=publishing.publish, args=(staged, run)))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    found = restored(run)
    close(found, next(tree for tree in trees if tree.keys() == found.keys()), 0)


@pytest.mark.parametrize("use_ocdbt", [True, False])
def test_an_open_checkpoint_never_gives_a_later_save(use_ocdbt, tmp_path):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=use_ocdbt)
    ocp.Checkpointer(handler).save(path := tmp_path / "run", OLD)
    opened = bridge.load(path)
    ocp.Checkpointer(handler).save(path, NEW, force=True)
    with refuses("changed while it was being read", OSError):
        opened["w"]
    bridge.save(path, bridge.load(path))
    close(restored(path), NEW, 0)


def random_values(name, *shape):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    values = np.random.default_rng(0).uniform(-4, 4, shape)
    if name.startswith("uint") or name.endswith("fnu"):
        values = np.abs(values)
    if name == "bool":
        return values > 0
    with np.errstate(invalid="ignore"):
        return (values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)


def same_bits(a, b):
    return (a.dtype, a.shape, np.asarray(a).tobytes()) == (b.dtype, b.shape, b.tobytes())


NUMERIC = [
    name
    for name, value in vars(tensorstore).items()
    if isinstance(value, tensorstore.dtype)
    and name not in ("byte", "char", "json", "string", "ustring")
]


@pytest.mark.parametrize("held", ["in NumPy", "on a device", "in a file"])
def test_orbax_reads_every_dtype_that_it_has(held, tmp_path):
    assert {"float8_e4m3fnuz", "int4", "complex128"} < set(NUMERIC)
    tree = {name: random_values(name, 260, 260) for name in NUMERIC}
    with jax.enable_x64():
        bridge.save(path := tmp_path / "a", jax.device_put(tree) if "device" in held else tree)
        if held == "in a file":  # Then it is written chunk by chunk.
            bridge.save(path := tmp_path / "b", bridge.load(tmp_path / "a"))
        theirs = restored(path)
    ours = bridge.load(path)
    assert [name for name in tree if not same_bits(theirs[name], tree[name])] == []
    assert [name for name in tree if not same_bits(ours[name], tree[name])] == []


def test_other_dtypes_come_back_from_their_bits(tmp_path):
    names = ["uint4", "uint2", "float8_e4m3", "float6_e2m3fn", "longdouble", "clongdouble"]
    tree = {f"{n}{len(s)}": random_values(n, *s) for n in names for s in [(), (260, 260)]}
    bridge.save(tmp_path / "a", tree)
    bridge.save(tmp_path / "b", bridge.load(tmp_path / "a"))
    for name, array in bridge.load(tmp_path / "b").items():
        assert array.dtype == tree[name].dtype and np.array_equal(array, tree[name])


def test_orbax_takes_a_save_for_its_own(tmp_path):
    save_file({"large": np.asarray(normal(0, 200, 200))}, tmp_path / "a.safetensors")
    bridge.save(path := tmp_path / "b", bridge.load(tmp_path / "a.safetensors"))
    ocp.Checkpointer(ocp.StandardCheckpointHandler()).save(tmp_path / "c", NEW)
    ours, theirs = (ocp.StandardCheckpointer().metadata(p) for p in (path, tmp_path / "c"))
    assert ours.item_handlers == theirs.item_handlers
    assert ours.commit_timestamp_nsecs > ours.init_timestamp_nsecs
    assert ours.item_metadata["large"].shape == (200, 200)
    close(ocp.PyTreeCheckpointer().restore(path), {"large": normal(0, 200, 200)}, 0)

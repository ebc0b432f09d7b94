import subprocess
import sys
from pathlib import Path

from affix.cluster.launch.ray_local import session_folder

HOLDER = """
import sys
from affix.cluster.launch.ray_local import session_folder

with session_folder(sys.argv[1]) as folder:
    print(folder, flush=True)
    sys.stdin.read()
"""


def test_a_start_removes_a_killed_servers_folder_and_no_other(tmp_path):
    (unrelated := tmp_path / "affix-notes").mkdir()
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as holder:
        held = Path(holder.stdout.readline().strip())
        with session_folder(str(tmp_path)) as ours:
            assert set(tmp_path.iterdir()) == {unrelated, held, Path(ours)}
        holder.kill()
    assert held.exists()
    with session_folder(str(tmp_path)) as ours:
        assert set(tmp_path.iterdir()) == {unrelated, Path(ours)}
    assert list(tmp_path.iterdir()) == [unrelated]

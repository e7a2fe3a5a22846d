from farm.publish.staging import Staging, clear_staging
from tests.job_files import contents
from tests.unit.cann_trees import write


def test_after_a_kill_only_the_files_that_were_checked_are_deleted(tmp_path):
    for name in ("farms", "mine", "taken"):
        write(tmp_path / "job" / name, name)
    staging = Staging(tmp_path, "killed")
    write(staging.new / "job/taken", "new")
    staging.swap(going=["job"], replaced=["job/farms"], coming=["job"])
    clear_staging(tmp_path)
    assert contents(tmp_path) == {"job/mine": b"mine", "job/taken": b"new", "job/taken.killed": b"taken"}

"""The pickle machine and its rules. The input is the pickle, in an archive made around it."""

from fuzz.file_seeds import check_file, object_pickles, tensor_pickles
from fuzz.zip_files import archive_around


def seeds():
    yield from object_pickles()
    yield from tensor_pickles()


def check(data):
    check_file(archive_around(data))

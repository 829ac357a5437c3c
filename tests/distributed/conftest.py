import pytest

from support.runs import MODULE, start_ranks, wait_for_processes


@pytest.fixture(scope="session")
def train_arguments(toy_settings):
    return lambda directory, *settings: ["train", "supcon-mpl", *toy_settings, *settings, "--out", directory]


@pytest.fixture(scope="session")
def two_rank_run(train_arguments, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("two-ranks")
    wait_for_processes(start_ranks([*MODULE, *train_arguments(output_directory)], 2))
    return output_directory

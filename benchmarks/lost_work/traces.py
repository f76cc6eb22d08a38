"""The jobs to replay: read from a file, or made up in the shape of Microsoft's Philly trace."""

import csv
import math
import random
from typing import NamedTuple

from benchmarks.lost_work.cluster import DAY, HOUR

COLUMNS = ["submitted_s", "duration_s", "gpus"]
# By GPUs, jobs a day and their median hours. Lengths are log-normal: most jobs are short, most GPU-hours are not.
SHAPE = {1: (1150, 1 / 3), 2: (23, 2), 4: (28, 5), 8: (23, 6.5), 16: (2, 6), 32: (0.6, 4)}
SPREAD, LONGEST_DAYS = 1.8, 50


class Job(NamedTuple):
    submitted: int
    duration: int
    gpus: int


def read(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = csv.reader(file)
        if next(rows, None) != COLUMNS:
            raise ValueError(f"the first line must be {','.join(COLUMNS)}")
        return sorted((_job(row, rows.line_num) for row in rows if row), key=lambda job: job.submitted)


def generated(seed=0, days=100):
    chance, jobs = random.Random(seed), []
    for gpus, (daily, median_hours) in SHAPE.items():
        for _ in range(round(daily * days)):
            duration = min(chance.lognormvariate(math.log(median_hours * HOUR), SPREAD), LONGEST_DAYS * DAY)
            jobs.append(Job(chance.randrange(days * DAY), math.ceil(duration), gpus))
    return sorted(jobs)


def _job(row, line):
    if len(row) != len(COLUMNS) or not all(map(str.isdecimal, row)) or int(row[-1]) == 0:
        raise ValueError(f"line {line} must be three whole numbers, with at least one GPU")
    return Job(*map(int, row))

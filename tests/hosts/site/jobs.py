"""`python -m tests.hosts.site.jobs celery`, or `rq`, runs a worker. A job's result goes to a Redis list."""

import json
import os
import sys
import warnings

from celery import Celery
from celery.platforms import SecurityWarning
from redis import Redis
from rq import Worker

from tests.hosts.site import work

celery = Celery(broker=os.environ.get("BROKER_URL"))


def broker():
    return Redis.from_url(os.environ["BROKER_URL"])


def visit(results, pk, stock):
    broker().rpush(results, json.dumps(work.visit(pk, stock)))


class WorkerWithoutCommands(Worker):
    """With redis-py 8, the thread on which RQ hears commands sometimes holds up its exit."""

    def subscribe(self):
        pass


if __name__ == "__main__":
    work.warm_up()
    if sys.argv[1] == "rq":
        WorkerWithoutCommands(["default"], connection=broker()).work(logging_level="WARNING")
    else:
        warnings.simplefilter("ignore", SecurityWarning)  # of running as root
        celery.task(visit, name="visit")
        options = "--concurrency=2 --without-mingle --without-gossip"
        celery.worker_main(["--quiet", "worker", "--pool=prefork", *options.split()])

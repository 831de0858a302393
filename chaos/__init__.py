"""`make chaos`: readers and writers on real servers, under faults, with every read checked afterwards."""

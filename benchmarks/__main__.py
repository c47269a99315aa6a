"""Runs every benchmark in turn. Each module also runs alone, with `python -m`."""

from benchmarks import launcher, meeting, pipelines, resources, round_trips, survival, training

if __name__ == "__main__":
    round_trips.main([])
    training.main()
    resources.main()
    pipelines.main([])
    launcher.main()
    meeting.main()
    survival.main()

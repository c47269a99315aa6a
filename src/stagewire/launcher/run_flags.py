"""The flags of `stagewire run`: all of torchrun's, and a few of its own."""

from stagewire.elastic.options import NUMA_BINDINGS, parse_filters, parse_ranks, parse_streams
from stagewire.launcher import values
from stagewire.launcher.flags import Flag
from stagewire.launcher.values import one_of

MEETING_FLAGS = (
    Flag("rdzv-backend", values.word, "NAME", "embedded (or c10d, or static), etcd or kubernetes"),
    Flag("rdzv-endpoint", str.strip, "HOST:PORT", "where the nodes meet"),
    Flag("rdzv-id", values.name, "ID", "the job's id, the same on every node", may_be_empty=True),
    Flag("rdzv-conf", str.strip, "KEY=VALUE,...", "the back end's timeouts and credentials"),
)

FLAGS = (
    Flag("nproc-per-node", values.workers, "N", "workers: a number, cpu, gpu or auto (default 1)"),
    Flag("nnodes", values.nodes, "MIN:MAX", "nodes: a number, or a range (default 1)"),
    *MEETING_FLAGS,
    Flag("standalone", values.switch, help="one node, whatever the rendezvous flags say"),
    Flag("node-rank", values.count, "N", "this node's fixed rank"),
    Flag(
        "master-addr",
        values.host,
        "HOST",
        "node 0, if ranks are fixed (default 127.0.0.1)",
        may_be_empty=True,
    ),
    Flag("master-port", values.port, "PORT", "its port (default 29500, or free on one node)"),
    Flag("local-addr", values.host, "HOST", "where other nodes reach this one", may_be_empty=True),
    Flag("role", values.name, "NAME", "ROLE_NAME (default: default)", may_be_empty=True),
    Flag("max-restarts", values.count, "N", "restarts after failures (default 0)"),
    Flag("restart", one_of("job", "worker"), "WHAT", "job (the default), or the failed worker"),
    Flag(
        "shutdown-timeout",
        values.seconds,
        "SECONDS",
        "time that workers get to stop before SIGKILL (default 30)",
        fallback_variable="TORCH_ELASTIC_SHUTDOWN_TIMEOUT",
    ),
    Flag("progress-deadline", values.deadline, "SECONDS", "the longest gap in elastic.progress()"),
    Flag("signals-to-handle", values.signals, "SIGNALS", "further signals that stop the job"),
    Flag(
        "departure-code", values.exit_code, "N", "exit code if this node leaves early (default 1)"
    ),
    Flag("module", values.switch, help="run SCRIPT as `python -m` would", short="-m"),
    Flag("no-python", values.switch, help="run SCRIPT as a program of its own"),
    Flag("run-path", values.switch, help="run SCRIPT as Python, despite --no-python"),
    Flag("cold", values.switch, help="start each worker as a new interpreter"),
    Flag("use-env", values.switch, help="for `stagewire launch`: do not pass --local-rank"),
    Flag("virtual-local-rank", values.switch, help="show each worker only its own GPU"),
    Flag("numa-binding", one_of(*NUMA_BINDINGS), "MODE", ", ".join(NUMA_BINDINGS)),
    Flag("log-dir", values.path, "DIRECTORY", "where log files and events go"),
    Flag("redirects", parse_streams, "STREAMS", "to files: 1 stdout, 2 stderr, 3 both", short="-r"),
    Flag("tee", parse_streams, "STREAMS", "to files, and tagged to the console", short="-t"),
    Flag(
        "log-line-prefix-template",
        str,
        "TEMPLATE",
        "the tag, from ${hostname}, ${rank}, ${local_rank} and ${role_name}",
        fallback_variable="TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE",
        may_be_empty=True,
    ),
    Flag("local-ranks-filter", parse_ranks, "RANKS", "the only local ranks on the console"),
    Flag("duplicate-stdout-filters", parse_filters, "TEXTS", "copy lines that hold one to a file"),
    Flag("duplicate-stderr-filters", parse_filters, "TEXTS", "likewise, for stderr"),
    Flag("events", values.file, "FILE", "append JSON events to a file"),
    Flag(
        "event-log-handler",
        one_of("null", "console", why="other handlers plug into torch's own agent"),
        "NAME",
        "console writes JSON events to stderr",
    ),
    Flag(
        "metrics-port",
        values.port,
        "PORT",
        "serve /healthz, /readyz and /metrics",
        fallback_variable="TORCHELASTIC_HEALTH_CHECK_PORT",
    ),
    Flag("metrics-addr", values.host, "HOST", "the address to serve them on (default 127.0.0.1)"),
    # What these ask for holds anyway: failures are seen at once, a node that has finished
    # waits for as long as others work, and a script's workers are programs of their own.
    Flag("exit-barrier-timeout", values.seconds, "SECONDS"),
    Flag("monitor-interval", values.seconds, "SECONDS"),
    Flag("start-method", one_of("spawn", "fork", "forkserver"), "METHOD"),
    Flag("logs-specs", one_of("default", why="other classes plug into torch's own agent"), "NAME"),
    Flag("print-completion", values.refused("there is no completion script; see --help"), "SHELL"),
)

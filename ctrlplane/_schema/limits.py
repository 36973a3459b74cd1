"""The limits on every input. The client and the server both check them."""

MAX_BODY_BYTES = 256 * 2**20  # An agent that joins again sends all of its regions at once.
MAX_OPERATOR_BODY_BYTES = 2 * 2**20  # for a request that does not come from an agent
MAX_RECORD_BYTES = 256 * 2**10
MAX_NAME_BYTES = 256
MAX_REGION_NAME_BYTES = 1024
MAX_LABELS = 64
MAX_LABEL_VALUE_BYTES = 1024
MAX_REGIONS = 1_000_000
MAX_SPECS = 16_384  # connections that one agent has declared
MAX_DIMENSIONS = 64
MAX_WORD_LENGTH = 256  # for device names and other short strings
MAX_DTYPE_LENGTH = 4096  # A structured dtype lists all of its fields.
MAX_TOKEN_BYTES = 1024
MAX_WAIT_SECONDS = 30.0  # for one request of a long poll
MAX_WATCH_BACKLOG = 65_536  # changed aliases that a watcher has yet to read
MAX_ANNOUNCEMENTS = 4096  # of one agent
MAX_RULES = 256
MAX_QP_NUM = 64
MAX_REASON_LENGTH = 512  # for the reason why a link is down
MAX_STATUS_BYTES = 16 * 2**10
# This limits a command's arguments, and its result. etcd must fit either in one transaction.
MAX_VALUE_BYTES = 512 * 2**10
MAX_ERROR_LENGTH = 8192
MAX_JSON_DEPTH = 64
MAX_COMMAND_NAMES = 256
MAX_CONCURRENCY = 1024
MAX_OPEN_JOBS = 100_000
MAX_FINISHED_JOBS = 100_000
# This limits the large values of unfinished jobs, and of finished ones. etcd's quota is 2 GiB.
MAX_SHARED_JOB_BYTES = 256 * 2**20
MIN_LEASE_SECONDS = 0.1
MAX_LEASE_SECONDS = 86_400.0

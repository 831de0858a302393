"""The faults, by name."""

from chaos.scenarios import database, processes, redis_faults
from chaos.scenarios.base import Scenario

SCENARIOS: dict[str, type[Scenario]] = {
    "calm": processes.Calm,
    "overtaken-fill": processes.OvertakenFill,
    "deaf-reader": processes.DeafReader,
    "lost-messages": processes.LostMessages,
    "killed": processes.Killed,
    "frozen": processes.Frozen,
    "idle-reader": processes.IdleReader,
    "long-held": processes.LongHeld,
    "overflowing-log": processes.OverflowingLog,
    "two-writers": processes.TwoWriters,
    "blocked-writer": processes.BlockedWriter,
    "cluster-races": processes.ClusterRaces,
    "plain-values": processes.PlainValues,
    "neighbours": database.Neighbours,
    "outside-writer": database.OutsideWriter,
    "quiet-site": database.QuietSite,
    "failover": database.Failover,
    "redis-killed": redis_faults.RedisKilled,
    "redis-frozen": redis_faults.RedisFrozen,
    "old-snapshot": redis_faults.OldSnapshot,
    "flushed": redis_faults.Flushed,
    "full": redis_faults.Full,
    "evicting": redis_faults.Evicting,
    "slots-evicted": redis_faults.SlotsEvicted,
    "deposits": redis_faults.Deposits,
    "flash-sale": redis_faults.FlashSale,
    "dormant": redis_faults.Dormant,
    "cut-off": redis_faults.CutOff,
    "relay": redis_faults.Relay,
    "mixed": redis_faults.Mixed,
    "sentinel": redis_faults.SentinelFailover,
    "cluster": redis_faults.ClusterFailover,
}

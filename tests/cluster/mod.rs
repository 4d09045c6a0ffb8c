//! Clusters: the links between processes, and whole jobs.

mod jobs;
mod links;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod shards;

/// Free loopback addresses.
fn hosts(count: usize) -> Vec<String> {
    (0..count).map(|_| format!("127.0.0.1:{}", crate::support::free_port())).collect()
}

/// A line of Datastream's JSON, which writes a row whose key is `id`.
pub fn event(table: &str, position: u64, row: serde_json::Value) -> String {
    let metadata = serde_json::json!({
        "database": "shop", "table": table, "primary_keys": ["id"], "change_type": "INSERT",
        "log_file": "binlog.000001", "log_position": position,
    });
    let event = serde_json::json!({
        "read_method": "mysql-cdc-binlog", "source_timestamp": "2026-01-01T00:00:00Z",
        "source_metadata": metadata, "payload": row,
    });
    format!("{event}\n")
}

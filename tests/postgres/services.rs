//! Managed services, imitated on a real server: their roles, settings and refused functions.

use super::Migration;
use super::server::{Database, Server};
use crate::support::Spanner;

/// As on every service, the administrator is no superuser.
const SHOP: &str = "CREATE ROLE master LOGIN CREATEROLE PASSWORD 'x';
    CREATE ROLE ferry LOGIN PASSWORD 'x'; GRANT CREATE ON DATABASE postgres TO ferry;
    CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1); ALTER TABLE t OWNER TO ferry";

/// Aurora's own functions. It refuses those of a standby, and those of the log until
/// `rds.logical_replication` is on.
const AURORA: &str = "SET allow_system_table_mods = on;
    CREATE FUNCTION pg_catalog.aurora_version() RETURNS text RETURN '16.4.0';
    CREATE FUNCTION pg_catalog.aurora_db_instance_identifier() RETURNS text
        RETURN CASE WHEN pg_is_in_recovery() THEN 'second' ELSE 'first' END;
    CREATE FUNCTION pg_catalog.aurora_replica_status()
        RETURNS TABLE (server_id text, session_id text, replica_lag_in_msec real) LANGUAGE sql
        AS $$VALUES ('first', 'MASTER_SESSION_ID', NULL), ('second', 'a', 7000::real)$$;
    REVOKE EXECUTE ON FUNCTION pg_last_wal_receive_lsn, pg_last_wal_replay_lsn,
        pg_last_xact_replay_timestamp, pg_stat_get_wal_receiver, pg_current_wal_insert_lsn,
        pg_current_wal_flush_lsn FROM PUBLIC";

fn shop(server: &Server) -> Migration {
    let source = Database { port: server.port, name: "postgres".into() };
    source.execute(SHOP);
    let it = Migration::between(source, Spanner::create(""));
    it.configure("ferry:x", "");
    it.call("schema --apply").expect(0);
    it
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn the_slot_that_a_cutover_needs_is_missed_early_and_has_a_remedy() {
    let server = Server::alone_with(&["max_replication_slots=1"]);
    let it = shop(&server);
    it.configure("postgres", "");
    it.call("check").expect(0).says("`cutover` needs one");
    it.run();
    it.call("check").expect(0).says("`cutover` needs one");
    it.call("cutover --dry-run").expect(1).says("or raise `max_replication_slots`");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn each_service_gets_remedies_that_work_there() {
    let server = Server::alone_with(&["wal_level=replica", "max_replication_slots=0"]);
    let it = shop(&server);
    let alter = r#"ALTER ROLE "ferry" REPLICATION"#;
    for (role, decoding, replication) in [
        (
            "rds_superuser",
            "On Amazon RDS, set `rds.logical_replication` to 1 in the instance's parameter group",
            r#"GRANT rds_replication TO "ferry""#,
        ),
        ("cloudsqlsuperuser", "On Cloud SQL, set `cloudsql.logical_decoding` to on", alter),
        ("alloydbsuperuser", "On AlloyDB, set `alloydb.logical_decoding` to on", alter),
        ("azure_pg_admin", "On Azure, set `wal_level` to logical", alter),
    ] {
        it.source.execute(&format!("CREATE ROLE {role}"));
        let checked = it.call("check").expect(2).says(decoding).says(replication);
        let checked = checked.says("set `max_replication_slots` to a higher number");
        assert!(!checked.stdout.contains("ALTER SYSTEM"), "{checked:?}");
        assert_eq!(checked.stdout.contains("ALTER ROLE"), replication == alter);
        assert_eq!(checked.stdout.contains("102400"), role != "azure_pg_admin");
        it.call("run").expect(1).says(decoding);
        it.source.execute(&format!("DROP ROLE {role}"));
    }

    // A dump has brought another service's role.
    it.source.execute(
        "CREATE ROLE alloydbsuperuser; ALTER DATABASE postgres SET rds.logical_replication = off",
    );
    it.call("check").says("On Amazon RDS");
    it.source.execute(AURORA);
    it.call("run")
        .expect(1)
        .says("`rds.logical_replication` to 1 in the cluster's parameter group");
}

#[test]
#[ignore = "needs PostgreSQL and the Spanner emulator"]
fn aurora_is_migrated_without_the_functions_that_it_refuses() {
    let writer = Server::alone();
    let it = shop(&writer);
    it.source.execute(&format!(
        "{AURORA}; GRANT EXECUTE ON FUNCTION pg_current_wal_insert_lsn, pg_current_wal_flush_lsn TO PUBLIC;
         CREATE ROLE rds_replication; GRANT rds_replication TO master WITH ADMIN OPTION"
    ));
    let grant = r#"GRANT rds_replication TO "ferry""#;
    it.call("run").expect(1).says(grant);
    // The service gives the role's members what only an attribute gives here.
    it.source
        .execute(&format!("SET ROLE master; {grant}; RESET ROLE; ALTER ROLE ferry REPLICATION"));

    let replica = writer.replica();
    let reader = Database { port: replica.port, name: "postgres".into() }.url("ferry:x");
    it.configure_url(&reader, "");
    it.call("check").expect(2).says("Give the cluster's endpoint as `url`");
    it.call("run").expect(1).says("Give the cluster's endpoint as `url`");
    it.configure("ferry:x", &format!("copy_url = '{reader}'"));
    it.call("check").expect(2).says("Remove `copy_url`");
    it.call("run").expect(1).says("Remove `copy_url`");

    let watched = |most| format!("replicas = ['{reader}']\nmax_replica_lag_seconds = {most}");
    it.configure("ferry:x", &watched(5));
    it.call("check").expect(0);
    let waiting = it.start("run");
    crate::support::wait_for("the throttle", || waiting.output().contains("is 7 s behind"));
    waiting.signal("TERM");
    waiting.wait();
    it.configure("ferry:x", &watched(10));
    it.run();
    it.source.execute("INSERT INTO t VALUES (2)");
    it.run();
    it.assert_same("SELECT id FROM t ORDER BY id");
    it.call("cutover --quiet-for 0").expect(0);
    it.call("cleanup --yes").expect(0);
    assert_eq!(it.slot("slot_name"), [""; 0]);
}

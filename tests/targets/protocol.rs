//! The parts of the service's protocol that the emulator lacks, on the stand-in.

use std::time::Duration;

use prost::Message;
use prost_types::value::Kind;
use proto::transaction_selector::Selector;
use spanferry::internal::db::spanner::{self, Priority, Settings, proto};
use spanferry::internal::db::target::cost;
use spanferry::internal::db::target::{
    Attempts, Lookup, Read, RefusalCode, TargetError, Transaction,
};
use spanferry::internal::model::{Mutation, Row, Timestamp, Type, Value};
use tonic::Code;

use super::Database;
use super::stand_in::{Behaviour, StandIn, Twist};
use crate::support::{block_on, show};

const DDL: &str = "CREATE TABLE t (id INT64, n INT64) PRIMARY KEY (id); CREATE INDEX by_n ON t (n)";

fn start(adjust: fn(&mut Settings)) -> (StandIn, Database) {
    let server = StandIn::start(DDL, Behaviour { records: true, ..Behaviour::default() });
    let mut settings = server.settings();
    adjust(&mut settings);
    let database = Database::new(block_on(spanner::open(&settings, "shop")).unwrap());
    server.take_requests();
    (server, database)
}

/// Reads a row twice, then writes it.
fn guarded_write(db: &Database) -> Result<Timestamp, TargetError> {
    let (table, row) = (db.table("t"), Row::of([Value::Int(1)]));
    let lookup = Lookup { table, by: &[0], values: &[row.view()], columns: &[1], limit: None };
    block_on(async {
        let mut transaction = db.target.begin();
        transaction.read(lookup).await?;
        transaction.read(lookup).await?;
        let columns = &["id".to_owned()];
        transaction.commit(&[Mutation::Upsert { table, columns, rows: vec![row.view()] }]).await
    })
}

fn methods(requests: &[(String, bytes::Bytes)]) -> Vec<&str> {
    requests.iter().map(|(method, _)| method.as_str()).collect()
}

#[test]
fn the_first_read_begins_the_transaction_and_carries_the_options() {
    let (server, db) = start(|settings| {
        settings.priority = Priority::Low;
        settings.commit_delay_ms = Some(25);
        settings.exclude_from_change_streams = true;
    });
    guarded_write(&db).unwrap();
    let requests = server.take_requests();
    assert_eq!(methods(&requests), ["StreamingRead", "StreamingRead", "Commit"]);
    let read = proto::ReadRequest::decode(&requests[0].1[..]).unwrap();
    let Some(Selector::Begin(options)) = read.transaction.unwrap().selector else { panic!() };
    assert!(options.exclude_txn_from_change_streams);
    let commit = proto::CommitRequest::decode(&requests[2].1[..]).unwrap();
    assert_eq!(commit.max_commit_delay.unwrap().nanos, 25_000_000);
    for options in [read.request_options.unwrap(), commit.request_options.unwrap()] {
        assert_eq!(options.priority(), proto::request_options::Priority::Low);
        assert_eq!(options.transaction_tag, "txBy=shop");
    }
}

#[test]
fn a_commit_is_sent_again_with_the_token_that_spanner_asks_for() {
    let (server, db) = start(|_| {});
    server.twist("Commit", Twist::AskAgain);
    guarded_write(&db).unwrap();
    let commits = server.take_requests().split_off(2);
    let commits =
        commits.iter().map(|(_, request)| proto::CommitRequest::decode(&request[..]).unwrap());
    let sent: Vec<_> = commits
        .map(|commit| (commit.precommit_token.unwrap().seq_num, commit.mutations.len()))
        .collect();
    let [(newest, 1), (asked, 0)] = sent[..] else { panic!("{sent:?}") };
    assert_eq!(asked, newest + 1, "the first commit must carry the last read's token");
    assert_eq!((server.counts().commits, server.counts().rows), (1, 1));
}

#[test]
fn two_reads_share_a_round_trip_once_the_transaction_has_begun_and_either_may_abort_it() {
    let (server, db) = start(|_| {});
    let (table, row) = (db.table("t"), Row::of([Value::Int(1)]));
    let lookup = Lookup { table, by: &[0], values: &[row.view()], columns: &[1], limit: None };
    let read_both = async |transaction: &mut Box<dyn Transaction>| {
        transaction.read_beside(lookup, Read::Exactly(lookup)).await
    };
    block_on(async {
        let mut transaction = db.target.begin();
        read_both(&mut transaction).await.unwrap();
        let begins = server.take_requests().into_iter().map(|(_, request)| {
            let read = proto::ReadRequest::decode(&request[..]).unwrap();
            matches!(read.transaction.unwrap().selector, Some(Selector::Begin(_)))
        });
        assert_eq!(Vec::from_iter(begins), [true, false]);

        server.twist("StreamingRead", Twist::Delay(Duration::from_secs(3_600)));
        let is_second_sent = async {
            let mut sent = 0;
            while sent < 2 {
                tokio::time::sleep(Duration::from_millis(5)).await;
                sent += server.take_requests().len();
            }
        };
        tokio::select! {
            _ = read_both(&mut transaction) => panic!("one read was not waited for"),
            sent = tokio::time::timeout(Duration::from_secs(60), is_second_sent) => sent.unwrap(),
        }

        for passing in 0..2 {
            let mut transaction = db.target.begin();
            transaction.read(lookup).await.unwrap();
            (0..passing).for_each(|_| server.twist("StreamingRead", Twist::Delay(Duration::ZERO)));
            let (code, message) = (Code::Aborted, "wounded");
            server.twist("StreamingRead", Twist::Fail { code, message, retry_after: None });
            assert!(matches!(read_both(&mut transaction).await, Err(TargetError::Aborted { .. })));
            assert!(matches!(transaction.commit(&[]).await, Err(TargetError::Aborted { .. })));
        }
    });
}

#[test]
fn a_lost_session_aborts_and_is_replaced() {
    let (server, db) = start(|_| {});
    for method in ["StreamingRead", "Commit"] {
        server.twist(method, Twist::LoseSessions);
        assert!(matches!(guarded_write(&db), Err(TargetError::Aborted { .. })));
        server.take_requests();
        guarded_write(&db).unwrap();
        assert_eq!(methods(&server.take_requests())[0], "CreateSession");
    }
}

#[test]
fn failures_are_told_apart_and_keep_their_delay() {
    let (server, db) = start(|_| {});
    let delay = Some(Duration::from_millis(1_250));
    for (code, message, expected) in [
        (Code::Aborted, "Transaction was aborted.", "aborted Some(1.25s)"),
        (Code::NotFound, "Transaction not found: 7", "aborted Some(1.25s)"),
        (
            Code::FailedPrecondition,
            "This transaction has been invalidated by a later one",
            "aborted Some(1.25s)",
        ),
        (Code::ResourceExhausted, "Overloaded", "unavailable Some(1.25s)"),
        (Code::DeadlineExceeded, "", "broke"),
        (Code::Internal, "RST_STREAM", "broke"),
        (Code::NotFound, "Parent row for row [Session not found] is missing", "refused NotFound"),
        (
            Code::FailedPrecondition,
            "New value exceeds the maximum size",
            "refused FailedPrecondition",
        ),
        (Code::NotFound, "Database not found: d", "failed"),
        (Code::PermissionDenied, "Caller is missing IAM permission", "failed"),
    ] {
        server.twist("Commit", Twist::Fail { code, message, retry_after: delay });
        let told = match guarded_write(&db).unwrap_err() {
            TargetError::Aborted { retry_after, .. } => format!("aborted {retry_after:?}"),
            TargetError::Unavailable { retry_after, .. } => format!("unavailable {retry_after:?}"),
            TargetError::Broke(_) => "broke".to_owned(),
            TargetError::Refused { code, .. } => format!("refused {code:?}"),
            _ => "failed".to_owned(),
        };
        assert_eq!(told, expected, "{code:?}: {message}");
    }
}

#[test]
fn calls_in_turn_stay_on_one_connection_until_it_fails_one() {
    let (server, db) = start(|_| {});
    assert_eq!(server.counts().connections, 1, "the schema's small queries share one");
    let db =
        Database { target: block_on(spanner::open(&server.settings(), "shop")).unwrap(), ..db };
    guarded_write(&db).unwrap();
    assert_eq!(server.counts().connections, 2);
    server.twist(
        "Commit",
        Twist::Fail { code: Code::Unavailable, message: "Draining", retry_after: None },
    );
    guarded_write(&db).unwrap_err();
    guarded_write(&db).unwrap();
    // The failed transaction's rollback may open one more.
    assert!(matches!(server.counts().connections, 3 | 4));
}

#[test]
fn chunked_values_are_joined_and_a_cut_stream_is_refused() {
    let (server, db) = start(|_| {});
    let text = |text: &str| prost_types::Value::from(Kind::StringValue(text.into()));
    let list =
        |values| prost_types::Value::from(Kind::ListValue(prost_types::ListValue { values }));
    let part = |values, chunked_value| proto::PartialResultSet {
        values,
        chunked_value,
        ..Default::default()
    };
    let parts = vec![
        part(vec![text("He")], true),
        part(vec![text("ll")], true),
        part(vec![text("o"), list(vec![text("a"), text("b")])], true),
        part(vec![list(vec![text("c"), Kind::NullValue(0).into()])], true),
        part(vec![list(vec![text("d")])], false),
    ];
    let types = [Type::String(None), Type::Array(Box::new(Type::String(None)))];
    server.twist("ExecuteStreamingSql", Twist::Stream(parts[..4].to_vec()));
    assert!(matches!(block_on(db.target.query("SELECT", &types)), Err(TargetError::Failed(_))));
    server.twist("ExecuteStreamingSql", Twist::Stream(parts));
    let rows = block_on(db.target.query("SELECT", &types)).unwrap();
    assert_eq!(show(&rows), [r#"Hello|["a", "bc", NULL, "d"]"#]);
}

#[test]
fn what_fits_by_our_count_fits_by_the_published_one() {
    let (server, db) = start(|_| {});
    let rows: Vec<Row> = (0..27_000).map(|id| Row::of([Value::Int(id), Value::Null])).collect();
    let columns = &["id", "n"].map(str::to_owned);
    let first = |count| {
        let rows = rows[..count].iter().map(Row::view).collect();
        [Mutation::Upsert { table: db.table("t"), columns, rows }]
    };
    assert_eq!([20_000, 20_001].map(|count| cost(&first(count)[0]).fits()), [true, false]);
    assert_eq!(db.commit_mutations(&first(20_000)), Ok(()));
    assert_eq!(db.commit_mutations(&first(27_000)), Err(RefusalCode::InvalidArgument));
    assert_eq!(methods(&server.take_requests()), ["Commit", "Commit"]);
}

#[test]
fn a_read_goes_on_from_its_last_resume_token() {
    let (server, db) = start(|_| {});
    let part = |number: &str, token: &str| proto::PartialResultSet {
        values: vec![Kind::StringValue(number.into()).into()],
        resume_token: token.into(),
        ..Default::default()
    };
    server.twist("ExecuteStreamingSql", Twist::CutStream(vec![part("1", "one"), part("2", "")]));
    server.twist("ExecuteStreamingSql", Twist::Stream(vec![part("2", ""), part("3", "")]));
    let rows = block_on(db.target.query("SELECT", &[Type::Int64])).unwrap();
    assert_eq!(show(&rows), ["1", "2", "3"]);
    let again = proto::ExecuteSqlRequest::decode(server.take_requests().remove(1).1).unwrap();
    assert_eq!(again.resume_token, b"one");
}

#[test]
fn an_attempt_names_the_transaction_that_was_aborted_before_it() {
    let (server, db) = start(|_| {});
    let (table, row, attempts) = (db.table("t"), Row::of([Value::Int(1)]), Attempts::default());
    let lookup = Lookup { table, by: &[0], values: &[row.view()], columns: &[1], limit: None };
    server.twist("Commit", Twist::Fail { code: Code::Aborted, message: "", retry_after: None });
    block_on(async {
        let mut first = db.target.begin_attempt(&attempts);
        first.read(lookup).await.unwrap();
        first.commit(&[]).await.unwrap_err();
        db.target.begin_attempt(&attempts).read(lookup).await.unwrap();
    });
    let requests = server.take_requests();
    let aborted = proto::CommitRequest::decode(&requests[1].1[..]).unwrap().transaction;
    let Some(proto::commit_request::Transaction::TransactionId(aborted)) = aborted else {
        panic!()
    };
    let read = proto::ReadRequest::decode(&requests[2].1[..]).unwrap();
    let Some(Selector::Begin(options)) = read.transaction.unwrap().selector else { panic!() };
    let Some(proto::transaction_options::Mode::ReadWrite(mode)) = options.mode else { panic!() };
    assert_eq!(mode.multiplexed_session_previous_transaction_id, aborted);
}

#[test]
fn a_query_names_its_index_unless_that_is_refused() {
    let (server, db) = start(|_| {});
    let (table, row) = (db.table("t"), Row::of([Value::Int(1)]));
    let lookup = Lookup { table, by: &[1], values: &[row.view()], columns: &[0], limit: None };
    let (code, message) = (Code::InvalidArgument, "The index is not ready");
    server.twist("ExecuteStreamingSql", Twist::Fail { code, message, retry_after: None });
    block_on(async { db.target.begin().read(lookup).await }).unwrap();
    let requests = server.take_requests().into_iter().take(2);
    let sql = requests.map(|(_, it)| proto::ExecuteSqlRequest::decode(it).unwrap().sql);
    assert!(sql.map(|it| it.contains("`t`@{FORCE_INDEX=`by_n`}")).eq([true, false]));
}

#[test]
fn a_separate_shadow_transaction_outlasts_a_slow_commit_of_the_data() {
    let ddl = format!("{DDL}; CREATE TABLE shadow_t (id INT64) PRIMARY KEY (id)");
    let server = StandIn::start(&ddl, Behaviour::default());
    let mut settings = server.settings();
    settings.shadow_database = Some(format!("{}-shadow", settings.database));
    let db = Database::new(block_on(spanner::open(&settings, "shop")).unwrap());
    let (row, columns) = (Row::of([Value::Int(1)]), &["id".to_owned()]);
    let tables @ [_, table] = ["t", "shadow_t"].map(|name| db.table(name));
    server.twist("Commit", Twist::Delay(Duration::from_millis(10_500)));
    block_on(async {
        let mut transaction = db.target.begin();
        let lookup = Lookup { table, by: &[0], values: &[row.view()], columns: &[0], limit: None };
        transaction.read(lookup).await.unwrap();
        let both = tables.map(|table| Mutation::Upsert { table, columns, rows: vec![row.view()] });
        transaction.commit(&both).await.unwrap();
    });
    assert_eq!(server.counts().commits, 2);
}

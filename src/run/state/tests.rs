use super::*;
use crate::db::driver::LiveError;

const NOW: Timestamp = Timestamp::new(1_000, 0);

fn following() -> Facts {
    let mut status = Status {
        running: true,
        generation: 2,
        saved_at: Some(NOW),
        as_of: Some(NOW),
        ..Status::default()
    };
    (status.progress.position, status.progress.lag_seconds) = (Some("0/1".into()), Some(0.0));
    Facts { status, is_live: true, can_cut_over: true, ..Facts::default() }
}

/// The stage, the activity, whether a person is needed, and the next step.
fn told(change: impl FnOnce(&mut Facts)) -> String {
    let mut facts = following();
    change(&mut facts);
    let State { stage, activity, needs_attention, next, status, .. } = State::of(facts, "f", NOW);
    assert_eq!(status.progress.lag_seconds.is_some(), status.running && !stage.is_final());
    let next = next.map_or("-".into(), |next| next.command.replace("spanferry ", ""));
    format!("{}, {activity:?}{}: {next}", stage.name(), if needs_attention { "!" } else { "" })
}

fn verified(equal: bool, complete: bool) -> impl FnOnce(&mut Facts) {
    move |it| it.verification = Some(Verification { equal, complete, ..Verification::default() })
}

fn waits(kind: WaitKind, cause: impl ToString, seconds: i64) -> impl FnOnce(&mut Facts) {
    let wait = kind.because(cause).since(Timestamp::new(NOW.seconds() - seconds, 0));
    move |it| it.status.progress.waits.push(wait)
}

fn killed(facts: &mut Facts) {
    (facts.status.running, facts.status.heard_at) = (false, Some(NOW));
}

fn failed(generation: u64, cause: impl ToString) -> impl FnOnce(&mut Facts) {
    let failure = Failure { generation, at: NOW, cause: cause.to_string() };
    move |it| it.failure = Some(failure)
}

#[test]
fn each_stage_has_its_next_step() {
    let cut_over = |it: &mut Facts| (it.status.sealed, it.has_receipt) = (true, true);
    let back = |running, sealed| {
        move |it: &mut Facts| {
            cut_over(it);
            it.way_back = Some(Status { running, sealed, ..following().status });
        }
    };
    assert_eq!(told(|it| it.status = Status::default()), "new, Stopped: check f");
    assert_eq!(
        told(|it| it.status.progress.copying.push(Default::default())),
        "copying, Running: -"
    );
    assert_eq!(told(|_| {}), "following, Running: verify f");
    assert_eq!(told(|it| it.can_cut_over = false), "following, Running: -");
    assert_eq!(told(|it| it.status.running = false), "following, Stopped: run f --follow");
    assert_eq!(told(verified(true, false)), "following, Running: verify f");
    assert_eq!(told(verified(false, true)), "following, Running!: verify f --repair");
    assert_eq!(told(verified(true, true)), "verified, Running: cutover f");
    assert_eq!(told(cut_over), "cut over, Finished: cleanup f");
    assert_eq!(told(back(true, false)), "flowing back, Running: cutback f");
    assert_eq!(told(back(false, false)), "flowing back, Stopped: reverse f --follow");
    assert_eq!(told(back(false, true)), "cut back, Finished: cleanup f");
    assert_eq!(told(|it| it.status.sealed = true), "cleaned up, Finished: -");
}

#[test]
fn a_job_that_does_not_go_on_never_looks_healthy() {
    let table = "x` `spanferry reset PIPELINE; rm".to_owned();
    let pause = LiveError::Paused { table, statements: Vec::new(), loses: false };
    let pause = waits(WaitKind::SchemaChange, pause, 1);
    assert_eq!(told(pause), "following, Paused!: schema f --apply");
    assert_eq!(told(waits(WaitKind::Breaker, "", 1)), "following, Paused!: dlq list f");
    assert_eq!(told(waits(WaitKind::Source, "", 1)), "following, Waiting!: -");
    assert_eq!(told(waits(WaitKind::Reply, "", 20)), "following, Waiting: -");
    assert_eq!(told(waits(WaitKind::Reply, "", 90)), "following, Waiting!: -");
    let lost = LiveError::LogLost("the log is gone".into());
    assert_eq!(told(failed(2, lost)), "following, Failed!: recopy f --all");
    assert_eq!(told(failed(2, "no login")), "following, Failed!: run f --follow");
    assert_eq!(told(failed(1, "an earlier run's")), "following, Running: verify f");
    assert_eq!(told(killed), "following, Silent!: run f --follow");
    assert_eq!(told(|it| it.status.ledger.totals.severe = 1), "following, Running!: dlq list f");
}

#[test]
fn a_servers_word_outranks_what_a_killed_run_left() {
    let paused = |it: &mut Facts| {
        let wait = Some(WaitKind::Resume.because("paused"));
        it.server = Some(Served { name: "shop".into(), wait });
        killed(it);
    };
    assert_eq!(told(paused), "following, Paused: job resume shop");
}

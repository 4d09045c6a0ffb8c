use super::*;
use crate::db::driver::LiveError;
use crate::model::Remedy;
use crate::run::binding::BindingError;
use crate::run::error::JobError;
use crate::source::change_stream::StreamError;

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
    Facts { name: "shop".into(), status, is_live: true, can_cut_over: true, ..Facts::default() }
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

fn ago(seconds: i64) -> Timestamp {
    Timestamp::new(NOW.seconds() - seconds, 0)
}

fn both(
    first: impl FnOnce(&mut Facts),
    second: impl FnOnce(&mut Facts),
) -> impl FnOnce(&mut Facts) {
    move |it| {
        first(it);
        second(it);
    }
}

fn verified(change: impl FnOnce(&mut Verification)) -> impl FnOnce(&mut Facts) {
    let mut last = Verification { equal: true, complete: true, ..Verification::default() };
    change(&mut last);
    move |it| it.verification = Some(last)
}

fn differs(mismatches: u64) -> impl FnOnce(&mut Facts) {
    verified(move |it| (it.equal, it.differing) = (false, [("t".into(), mismatches)].into()))
}

fn done(step: Step, seconds: i64) -> impl FnOnce(&mut Facts) {
    move |it| it.done = Some(Done { step, at: ago(seconds) })
}

fn waits(kind: WaitKind, seconds: i64) -> impl FnOnce(&mut Facts) {
    move |it| it.status.progress.waits.push(kind.because("").since(ago(seconds)))
}

fn paused(error: LiveError) -> impl FnOnce(&mut Facts) {
    let fault = Fault::from(error);
    let wait = Wait { remedy: fault.remedy, ..WaitKind::SchemaChange.because(&fault) };
    move |it| it.status.progress.waits.push(wait)
}

fn failed(error: impl Into<Fault>) -> impl FnOnce(&mut Facts) {
    let failure = Failure::of(&error.into()).map(|it| Failure { at: ago(100), ..it });
    move |it| (it.failure, it.status.running) = (failure, false)
}

fn stopped(seconds: i64) -> impl FnOnce(&mut Facts) {
    move |it| (it.status.running, it.status.saved_at) = (false, Some(ago(seconds)))
}

fn killed(facts: &mut Facts) {
    (facts.status.running, facts.status.heard_at) = (false, Some(ago(100)));
}

fn new(facts: &mut Facts) {
    facts.status = Status::default();
}

fn cut_over(facts: &mut Facts) {
    (facts.status.sealed, facts.has_receipt) = (true, true);
}

fn back(change: impl FnOnce(&mut Status)) -> impl FnOnce(&mut Facts) {
    let mut status = following().status;
    change(&mut status);
    both(cut_over, move |it| it.way_back = Some(status))
}

fn served(kind: WaitKind) -> impl FnOnce(&mut Facts) {
    move |it| it.server = Some(Served { wait: Some(kind.because("")) })
}

#[test]
fn each_stage_has_its_next_step() {
    assert_eq!(told(new), "new, Stopped: schema f --apply");
    assert_eq!(told(both(new, done(Step::Tables, 1))), "new, Stopped: run f --follow");
    assert_eq!(
        told(|it| it.status.progress.copying.push(Default::default())),
        "copying, Running: -"
    );
    assert_eq!(told(|_| {}), "following, Running: verify f");
    assert_eq!(told(done(Step::Tables, 1)), "following, Running: schema f --apply");
    assert_eq!(told(|it| it.can_cut_over = false), "following, Running: -");
    assert_eq!(told(stopped(1)), "following, Stopped: run f --follow");
    assert_eq!(told(verified(|_| {})), "verified, Running: cutover f");
    assert_eq!(told(cut_over), "cut over, Finished: cleanup f");
    assert_eq!(told(both(cut_over, done(Step::Cleanup, 0))), "cut over, Finished: -");
    assert_eq!(told(both(cut_over, done(Step::Cleanup, 9))), "cut over, Finished: cleanup f");
    assert_eq!(told(back(|_| {})), "flowing back, Running: cutback f");
    assert_eq!(told(back(|it| it.sealed = true)), "cut back, Finished: cleanup f");
    let with_letters =
        |it: &mut Facts| (it.status.sealed, it.status.ledger.totals.severe) = (true, 1);
    assert_eq!(told(with_letters), "cleaned up, Finished: -");
}

#[test]
fn a_refused_cutover_is_not_named_again_until_its_cause_is_mended() {
    let refused = |remedy| {
        both(verified(|_| {}), move |it| it.refusal = Some(Refusal { at: ago(5), remedy }))
    };
    assert_eq!(told(refused(None)), "verified, Running: check f");
    let applied = |seconds| both(refused(Some(Remedy::Schema)), done(Step::Schema, seconds));
    assert_eq!(told(applied(9)), "verified, Running: schema f --apply");
    assert_eq!(told(applied(1)), "verified, Running: cutover f");
}

#[test]
fn only_a_comparison_of_every_row_verifies() {
    assert_eq!(told(verified(|it| it.complete = false)), "following, Running: verify f");
    assert_eq!(told(verified(|it| it.changing = 1)), "following, Running: cutover f");
    assert_eq!(told(verified(|it| it.outdated = true)), "following, Running: cutover f");
    assert_eq!(told(differs(1)), "following, Running!: verify f --repair");
    assert_eq!(told(differs(0)), "following, Running!: verify f");
    let waiting = both(verified(|_| {}), |it| it.status.ledger.totals.retry = 1);
    assert_eq!(told(waiting), "following, Running!: dlq list f");
}

#[test]
fn a_job_that_does_not_go_on_never_looks_healthy() {
    assert_eq!(told(waits(WaitKind::Breaker, 1)), "following, Paused!: dlq list f");
    assert_eq!(told(waits(WaitKind::Source, 1)), "following, Waiting!: -");
    assert_eq!(told(waits(WaitKind::Reply, 20)), "following, Waiting: -");
    assert_eq!(told(waits(WaitKind::Reply, 90)), "following, Waiting!: -");
    assert_eq!(told(killed), "following, Silent!: run f --follow");
    assert_eq!(told(|it| it.status.ledger.totals.severe = 1), "following, Running!: dlq list f");
    let advised = |it: &mut Facts| it.status.progress.warnings.push("a short retention".into());
    assert_eq!(told(advised), "following, Running: verify f");
    let warned = |it: &mut Facts| it.status.progress.add_problem("a full slot".into());
    assert_eq!(told(warned), "following, Running!: verify f");
    let slot = |seconds| both(stopped(seconds), |it| it.has_slot = true);
    assert_eq!(told(slot(7_200)), "following, Stopped: run f --follow");
    assert_eq!(told(slot(90_000)), "following, Stopped!: run f --follow");
}

#[test]
fn a_start_outranks_what_came_before_it() {
    let starts = |seconds| move |it: &mut Facts| it.starting = Some(Starting::since(ago(seconds)));
    assert_eq!(told(starts(40)), "following, Running: verify f");
    assert_eq!(told(both(new, starts(5))), "new, Waiting: -");
    assert_eq!(told(both(killed, starts(40))), "following, Waiting!: -");
    assert_eq!(told(both(killed, starts(200))), "following, Silent!: run f --follow");
}

#[test]
fn an_error_names_its_own_remedy() {
    let table = || "x` `spanferry reset PIPELINE --yes".to_owned();
    let unfit = |loses| LiveError::Paused { table: table(), statements: Vec::new(), loses };
    assert_eq!(told(paused(unfit(false))), "following, Paused!: schema f --apply");
    assert_eq!(told(failed(LiveError::Failed(table()))), "following, Failed!: run f --follow");
    let lost = LiveError::LogLost("the log is gone".into());
    assert_eq!(told(failed(lost)), "following, Failed!: recopy f --all");
    let restored = JobError::from(BindingError::OlderTarget);
    assert_eq!(told(failed(restored)), "following, Failed!: reset f");
    let gone =
        |applied| both(failed(BindingError::TableGone(table())), done(Step::Schema, applied));
    assert_eq!(told(gone(200)), "following, Failed!: schema f --apply");
    assert_eq!(told(gone(1)), "following, Failed!: run f --follow");

    let mut facts = following();
    paused(unfit(true))(&mut facts);
    let Next { command, purpose } = State::of(facts, "f", NOW).next.unwrap();
    assert!(command.ends_with("--apply --yes") && purpose.starts_with("DELETES"));
}

#[test]
fn the_way_back_is_well_only_while_it_runs_and_nothing_is_in_doubt() {
    assert_eq!(told(back(|it| it.running = false)), "flowing back, Stopped!: reverse f --follow");
    let new_table = || back(|it| it.progress.warnings.push("a new table".into()));
    assert_eq!(told(new_table()), "flowing back, Running!: check f");
    let unequal = || both(back(|_| {}), differs(1));
    assert_eq!(told(unequal()), "flowing back, Running!: verify f");
    let (stream, from, cause) = Default::default();
    let expired = both(back(|_| {}), failed(StreamError::Lost { stream, from, cause }));
    assert_eq!(told(expired), "flowing back, Failed!: cleanup f");

    fn consistency(change: impl FnOnce(&mut Facts)) -> [bool; 2] {
        let mut facts = following();
        change(&mut facts);
        let status = State::of(facts, "f", NOW).status;
        [status.consistent, status.consistency[""].consistent]
    }
    assert_eq!(consistency(back(|_| {})), [true; 2]);
    assert_eq!(consistency(back(|it| it.running = false)), [false; 2]);
    assert_eq!([consistency(new_table()), consistency(unequal())], [[false; 2]; 2]);
}

#[test]
fn a_job_of_a_server_is_started_there() {
    let on_server = |it: &mut Facts| it.status.is_served = true;
    assert_eq!(told(both(served(WaitKind::Resume), killed)), "following, Paused: job resume shop");
    assert_eq!(told(both(on_server, stopped(1))), "following, Stopped: job resume shop");
    assert_eq!(told(served(WaitKind::Failed)), "following, Failed!: job resume shop");
    let lost = both(served(WaitKind::Failed), failed(LiveError::LogLost(String::new())));
    assert_eq!(told(lost), "following, Failed!: recopy f --all");
    let renamed = paused(LiveError::Renamed { old: "a".into(), new: "b".into() });
    assert_eq!(told(both(on_server, renamed)), "following, Paused!: job pause shop");
}

#[test]
fn a_heartbeat_from_the_future_is_no_sign_of_life() {
    let later = |seconds| Timestamp::new(Timestamp::now().seconds() + seconds, 0);
    assert_eq!([1, 3_600].map(|it| crate::run::heartbeat::is_recent(later(it))), [true, false]);
}

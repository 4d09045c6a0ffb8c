//! A user's own `DoFn` in the job.

use serde_json::json;
use spanferry::beam::{BoxError, DoFn, Output};
use spanferry::job::{Event, Job, Ledger, RunOptions, Tag, Value};

use super::job::{event, project, rows};
use crate::support::{Project, block_on};

#[path = "../../pipelines/custom_step.rs"]
#[allow(dead_code, reason = "its `main` is the example's")]
mod example;

fn job(project: &Project) -> Job {
    block_on(Job::load(project.path("p.toml").to_str().unwrap())).unwrap()
}

fn counts(ledger: Ledger) -> [u64; 4] {
    [ledger.totals.read, ledger.totals.applied, ledger.totals.severe, ledger.totals.skipped]
}

#[test]
fn a_letter_holds_the_event_before_the_step_and_a_replay_runs_the_step_again() {
    let ddl = "CREATE TABLE customers (customer_id INT64, mail STRING(MAX), name STRING(3)) PRIMARY KEY (customer_id)";
    let customer = |id: u64, mail: &str, name: &str| {
        event("customers", "INSERT", id, json!({"customer_id": id, "mail": mail, "name": name}))
    };
    let events = [
        customer(1, "al@example.com", "Al"),
        customer(2, "bertha@example.com", "Bertha"),
        customer(3, "", "Cy"),
        event("order_lines", "INSERT", 4, json!({"quantity": 0})),
    ];
    let project = project(ddl, "requires_step = true", &events);
    let ledger = block_on(job(&project).step(example::Anonymise).run(&RunOptions::default()));
    assert_eq!(counts(ledger.unwrap()), [4, 1, 2, 1]);
    let letters = project.run(&["dlq", "show", "p.toml", "--reason", "value_too_long"]).stdout;
    assert!(
        letters.contains("bertha@example.com") && !letters.contains("example.invalid"),
        "{letters}"
    );

    let text = std::fs::read_to_string(project.path("p.toml")).unwrap();
    project.write("p.toml", text + "rules = ['truncate']");
    assert!(project.run(&["dlq", "replay", "p.toml"]).expect(2).stderr.contains("requires_step"));
    let ledger = block_on(job(&project).step(example::Anonymise).replay(&[Tag::Severe]));
    assert_eq!(counts(ledger.unwrap()), [4, 2, 1, 1]);
    assert_eq!(
        rows(&project, "target.db", "customers"),
        ["1|customer-1@example.invalid|Al", "2|customer-2@example.invalid|Ber",]
    );
}

/// Does what each event's `do` column says.
#[derive(Clone, Default)]
struct Obey {
    held: Vec<Event>,
}

impl DoFn for Obey {
    type Input = Event;
    type Outputs = Output<Event>;

    fn process(&mut self, mut event: Event, out: &mut Output<Event>) -> Result<(), BoxError> {
        let Some(Value::Text(order)) = event.get("do") else { return Err("no order".into()) };
        let order = order.to_owned();
        event.remove("do");
        match order.as_str() {
            "drop" => {}
            "repeat" => out.extend([event.clone(), event]),
            "hold" => self.held.push(event),
            _ => {
                event.set(&order, Value::Int(7));
                out.emit(event);
            }
        }
        Ok(())
    }

    fn finish_bundle(&mut self, out: &mut Output<Event>) -> Result<(), BoxError> {
        out.extend(self.held.drain(..));
        Ok(())
    }
}

#[test]
fn each_change_has_one_outcome_whatever_the_step_emits() {
    let orders = (1..).zip(["hold", "a", "drop", "b", "repeat", "id"]);
    let events: Vec<_> = orders
        .map(|(id, order)| event("t", "INSERT", id, json!({"id": id, "do": order})))
        .collect();
    let project =
        project("CREATE TABLE t (id INT64, a INT64, b INT64) PRIMARY KEY (id)", "", &events);
    let job = job(&project).step(Obey::default());
    assert_eq!(counts(block_on(job.run(&RunOptions::default())).unwrap()), [6, 4, 1, 1]);
    assert_eq!(
        rows(&project, "target.db", "t"),
        ["1|NULL|NULL", "2|7|NULL", "4|NULL|7", "7|NULL|NULL"]
    );

    project.write("input/more.jsonl", event("t", "INSERT", 9, json!({"id": 9})));
    let error = block_on(job.run(&RunOptions::default())).unwrap_err();
    assert!(error.to_string().contains("no order"), "{error}");
}

#[derive(Clone)]
struct ShiftKeys;

impl DoFn for ShiftKeys {
    type Input = Event;
    type Outputs = Output<Event>;

    fn process(&mut self, mut event: Event, out: &mut Output<Event>) -> Result<(), BoxError> {
        let id: i64 = event.get("id").ok_or("no id")?.to_string().parse()?;
        event.set("id", Value::Int(id + 100));
        out.emit(event);
        Ok(())
    }
}

#[test]
fn an_old_row_has_its_key_edited_too() {
    use crate::support::sample;
    use spanferry::internal::format::flat;
    use spanferry::internal::model::{Change, Op, Row};

    let project = project(
        "CREATE TABLE t (id INT64) PRIMARY KEY (id)",
        "",
        &[event("t", "INSERT", 1, json!({"id": 1}))],
    );
    let job = job(&project).step(ShiftKeys);
    block_on(job.run(&RunOptions::default())).unwrap();
    // A letter is the shortest way to an event that has an old row.
    let moved = Change {
        before: Some(Row::of([Value::Int(1)])),
        ..sample::change(Op::Update, 9, Row::of([Value::Int(2)]))
    };
    let mut letter = b"{\"message\":".to_vec();
    flat::write(&sample::shape("t", &["id"], &["id"]), &moved, &mut letter);
    project.write("dlq/severe/moved.json", [&letter[..], b",\"error_message\":\"\"}"].concat());
    block_on(job.replay(&[Tag::Severe])).unwrap();
    assert_eq!(rows(&project, "target.db", "t"), ["102"]);
}

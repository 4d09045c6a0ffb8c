//! The examples in `pipelines/`, each on one worker, on four, and on two processes.

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../pipelines/order_totals.rs"]
mod order_totals;
#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../pipelines/windowed_clicks.rs"]
mod windowed_clicks;
#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../pipelines/word_count.rs"]
mod word_count;

use spanferry::beam::*;
use spanferry::job::io::{ReadChanges, StatePath, WriteSpanner};

use super::io::{at, load, rows};
use super::sorted;
use crate::support::{Project, block_on};

fn layouts() -> [TestPipeline; 3] {
    [TestPipeline::on_workers(1), TestPipeline::on_workers(4), TestPipeline::on_cluster(2, 1)]
}

#[test]
fn word_count_counts_words() {
    for layout in layouts() {
        let project = Project::new();
        project.write("in/a.txt", "The ferry, the sea.\n".repeat(20_000));
        project.write("in/b.txt", "Über the sea");
        let [input, output] = ["in", "out"].map(|name| project.path(name).display().to_string());
        let files = layout.run(|pipeline| word_count::build(pipeline, &input, &output)).unwrap();
        let text: String =
            files.iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
        assert_eq!(sorted(text.lines()), ["ferry 20000", "sea 20001", "the 40001", "über 1"]);
    }
}

#[test]
fn windowed_clicks_counts_each_minute_and_reports_the_late() {
    let expected = ["minute 0: home 2", "minute 1: cart 1", "minute 3: home 1", "late: cart at 50"];
    TestPipeline::assert_elements(expected.map(String::from), |pipeline| {
        windowed_clicks::build(pipeline, &b"5 home\n70 cart\n40 home\n200 home\n50 cart\n"[..])
    });
}

#[test]
fn order_totals_stay_current_across_runs() {
    let orders = include_str!("../../pipelines/order_totals/input/orders.jsonl");
    for (layout, saves) in layouts().into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let project = Project::new();
        project.write("pipeline.toml", include_str!("../../pipelines/order_totals/pipeline.toml"));
        project.write("schema.sql", include_str!("../../pipelines/order_totals/schema.sql"));
        let (file, letters) = (load(&project), project.path("dlq"));
        let (state, plain) = (StatePath::new(&at(&project, "state")), RunOptions::default());
        let options = if saves { plain.checkpoints(state) } else { plain };
        let run = || {
            let ran = layout.run_with(&options, |pipeline| {
                let (read, write) =
                    (block_on(ReadChanges::open(&file)), block_on(WriteSpanner::open(&file)));
                order_totals::build(
                    pipeline,
                    read.unwrap(),
                    write.unwrap(),
                    letters.to_str().unwrap(),
                )
                .severe
            });
            assert_eq!(ran.unwrap(), []);
            rows(&file, "order_totals")
        };

        let inserts = orders.lines().filter(|line| line.contains(r#":"INSERT""#));
        project.write("input/first.jsonl", Vec::from_iter(inserts).join("\n"));
        assert_eq!(run(), ["10|2|3500", "20|1|400", "30|1|9900"]);
        project.write("input/all.jsonl", orders);
        if saves {
            // Only its state can tell it of the inserts now.
            let rest = orders.lines().filter(|line| !line.contains(r#":"INSERT""#));
            project.write("input/all.jsonl", Vec::from_iter(rest).join("\n"));
            std::fs::remove_file(project.path("input/first.jsonl")).unwrap();
        }
        assert_eq!(run(), ["10|1|2500", "20|2|1600", "30|0|0"]);
        assert!(!letters.exists());
    }
}

#[test]
fn the_manual_shows_tally_as_it_is() {
    let manual = include_str!("../../docs/checkpoints.md");
    let example = include_str!("../../pipelines/tally.rs");
    assert!(manual.contains(&example[example.find("use clap").unwrap()..]));
}

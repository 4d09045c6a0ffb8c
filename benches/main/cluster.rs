//! How a cluster shares its work. One machine cannot show a speed-up, so this measures shares.

use std::net::TcpListener;
use std::process::Stdio;

use crate::files::{EVENTS, Input};
use crate::measure::{cost, median, usage};
use crate::support::sample;

/// Ten for each process of the largest cluster.
const FILES: u64 = 80;

pub fn run() {
    let input = Input::files(FILES, sample::avro, 2 * EVENTS / FILES);
    [1, 2, 4, 8].into_iter().for_each(|processes| shares(&input, processes));
    for arenas in [1, 16] {
        let cost = median(|| {
            let job = input.job();
            cost(job.command(16).env("_RJEM_MALLOC_CONF", format!("narenas:{arenas}")))
        });
        println!(
            "16 workers, {arenas} arenas: {:.2} CPU seconds, {:.2} s, {:.0} MiB",
            cost.cpu_seconds, cost.seconds, cost.peak_mib
        );
    }
}

fn shares(input: &Input, processes: usize) {
    let listeners =
        Vec::from_iter((0..processes).map(|_| TcpListener::bind("127.0.0.1:0").unwrap()));
    let hosts = listeners.into_iter().map(|it| it.local_addr().unwrap().to_string());
    let (hosts, job) = (Vec::from_iter(hosts).join(","), input.job());
    let start = |process: usize| {
        let mut command = job.command(1);
        if processes > 1 {
            command.args(["--hosts", &hosts, "--process", &process.to_string()]);
        }
        command.env("SPANFERRY_CLUSTER_TOKEN", "a-token-for-this-benchmark");
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
    };
    let running = Vec::from_iter((0..processes).map(start));
    let used = Vec::from_iter(running.into_iter().map(usage));
    let cpu_seconds: f64 = used.iter().map(|it| it.cpu_seconds).sum();
    let bytes: u64 = used.iter().map(|it| it.bytes_read).sum();
    let counts = job.stand_in.counts();
    assert!(counts.rows >= input.events);
    println!(
        "{processes} processes: {cpu_seconds:.2} CPU seconds; process 0 has {:.1}% of them ({:.2}x \
         the mean) and {:.1}% of the bytes read; {} rows a commit",
        100.0 * used[0].cpu_seconds / cpu_seconds,
        processes as f64 * used[0].cpu_seconds / cpu_seconds,
        100.0 * used[0].bytes_read as f64 / bytes as f64,
        counts.rows / counts.commits
    );
}

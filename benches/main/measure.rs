//! What the benchmarks share: the cost of a run of the real binary, as Linux accounts for it.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// `/proc` counts processor time in hundredths of a second.
const TICKS_A_SECOND: f64 = 100.0;

#[derive(Clone, Debug)]
pub struct Cost {
    pub seconds: f64,
    pub cpu_seconds: f64,
    pub peak_mib: f64,
    pub stdout: String,
}

/// The median of each figure over three turns, since one turn's may be off by a third.
pub fn median(turn: impl Fn() -> Cost) -> Cost {
    let turns = [turn(), turn(), turn()];
    let middle = |figure: fn(&Cost) -> f64| {
        let mut figures = turns.each_ref().map(figure);
        figures.sort_by(f64::total_cmp);
        figures[1]
    };
    Cost {
        seconds: middle(|cost| cost.seconds),
        cpu_seconds: middle(|cost| cost.cpu_seconds),
        peak_mib: middle(|cost| cost.peak_mib),
        stdout: turns[0].stdout.clone(),
    }
}

/// Runs a command that must exit 0, or 3 for dead letters. No other child may end meanwhile.
pub fn cost(command: &mut Command) -> Cost {
    let (stdout, stderr) =
        (tempfile::NamedTempFile::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
    command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()).stderr(stderr.reopen().unwrap());
    // The job's first checkpoint would otherwise wait for the input to reach the disk.
    assert!(Command::new("sync").status().unwrap().success());
    let (ticks, started) = (children_ticks(), Instant::now());
    let (mut child, mut peak_kib) = (command.spawn().unwrap(), 0);
    let status = loop {
        peak_kib = peak_kib.max(high_water_kib(child.id()).unwrap_or(0));
        match child.try_wait().unwrap() {
            Some(status) => break status,
            None => std::thread::sleep(Duration::from_millis(5)),
        }
    };
    assert!(matches!(status.code(), Some(0 | 3)), "{}", fs::read_to_string(stderr).unwrap());
    Cost {
        seconds: started.elapsed().as_secs_f64(),
        cpu_seconds: (children_ticks() - ticks) as f64 / TICKS_A_SECOND,
        peak_mib: peak_kib as f64 / 1_024.0,
        stdout: fs::read_to_string(stdout).unwrap(),
    }
}

/// What a process and its children have used.
pub struct Usage {
    pub cpu_seconds: f64,
    /// From files, and not from sockets.
    pub bytes_read: u64,
}

/// Waits for a child that must exit 0. No other may be waited for meanwhile.
pub fn usage(mut child: Child) -> Usage {
    let bytes_read = || {
        let counts = fs::read_to_string("/proc/self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let (ticks, bytes) = (children_ticks(), bytes_read());
    assert!(child.wait().unwrap().success());
    let cpu_seconds = (children_ticks() - ticks) as f64 / TICKS_A_SECOND;
    Usage { cpu_seconds, bytes_read: bytes_read() - bytes }
}

/// Runs `work` on one core, with every thread and process that it starts.
pub fn on_one_core<T>(work: impl FnOnce() -> T) -> T {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let cores =
        status.split_once("Cpus_allowed_list:").unwrap().1.split_whitespace().next().unwrap();
    let allow = |cores: &str| {
        let mut taskset = Command::new("taskset");
        taskset.args(["--cpu-list", "--pid", cores, &std::process::id().to_string()]);
        assert!(taskset.output().expect("taskset comes with util-linux").status.success());
    };
    allow(cores.split(['-', ',']).next().unwrap());
    let result = work();
    allow(cores);
    result
}

fn high_water_kib(process: u32) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse().ok()
}

/// The user and system time of the children that have been waited for.
fn children_ticks() -> u64 {
    let stat = fs::read_to_string("/proc/self/stat").expect("the benchmarks need Linux");
    let after_name = stat.rsplit_once(')').unwrap().1.split_whitespace();
    after_name.skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

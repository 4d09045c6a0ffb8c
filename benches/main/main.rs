//! Every benchmark, in one binary: `cargo bench -- NAME…` runs those named, and no name runs all.

#[cfg(feature = "jemalloc")]
#[path = "../../src/allocator.rs"]
mod allocator;
mod beam;
mod checkpoints;
mod cluster;
mod files;
mod latency;
mod live;
mod measure;
mod mysql;
mod ordered;
mod postgres;
mod reverse;
mod spanner;
#[path = "../../tests/support/mod.rs"]
mod support;

const BENCHMARKS: &[(&str, fn())] = &[
    ("beam", beam::run),
    ("checkpoints", checkpoints::run),
    ("files", files::run),
    ("scaling", files::scaling),
    ("cluster", cluster::run),
    ("spanner", spanner::run),
    ("mysql", mysql::run),
    ("latency", latency::run),
    ("ordered", ordered::run),
    ("postgres", postgres::run),
    ("reverse", reverse::run),
];

fn main() {
    let wanted: Vec<String> =
        std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    for &(name, run) in BENCHMARKS {
        if wanted.is_empty() || wanted.iter().any(|word| word == name) {
            println!("# {name}");
            run();
        }
    }
}

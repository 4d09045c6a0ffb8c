//! The layout that docs/architecture.md describes.

use std::path::{Path, PathBuf};

/// The first column of its table of modules.
fn layers() -> Vec<&'static str> {
    let rows = include_str!("../docs/architecture.md").lines();
    rows.filter_map(|row| row.strip_prefix("| `src/")?.split(['/', '.']).next()).collect()
}

fn files(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => {
            Vec::from_iter(path.extension().is_some_and(|it| it == "rs").then(|| path.into()))
        }
    }
}

/// Each source file's layer, its path, and its code without comments and unit tests.
fn sources() -> Vec<(String, PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let source = |path: PathBuf| {
        let top = path.strip_prefix(&root).unwrap().iter().next().unwrap().to_str().unwrap();
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text.lines().take_while(|line| *line != "mod tests {");
        let code: Vec<_> = code.filter(|line| !line.trim_start().starts_with("//")).collect();
        (top.trim_end_matches(".rs").to_owned(), path.clone(), code.join("\n"))
    };
    let is_product = |path: &PathBuf| !path.ends_with("lib.rs") && !path.ends_with("tests.rs");
    files(&root).into_iter().filter(is_product).map(source).collect()
}

#[test]
fn a_module_uses_only_those_above_it() {
    let layers = layers();
    for (layer, path, code) in sources().into_iter().filter(|(layer, ..)| layer != "allocator") {
        let own = layers.iter().position(|it| *it == layer);
        let own = own.unwrap_or_else(|| panic!("the table lacks {path:?}"));
        for below in &layers[own + 1..] {
            let is_used =
                ["::", ";"].iter().any(|end| code.contains(&format!("crate::{below}{end}")));
            assert!(!is_used, "{path:?} uses `{below}`");
        }
    }
}

#[test]
fn only_config_and_connect_tell_the_kinds_of_source_and_target_apart() {
    for (layer, path, code) in sources() {
        let tells = code.contains("SourceSettings::") || code.contains("TargetSettings::");
        assert!(!tells || layer == "config" || layer == "connect", "{path:?}");
    }
}

//! The text as a pipeline file, and as each file that a mapping can name.

#![no_main]

use std::sync::LazyLock;

use spanferry::internal::mapping::{Mapping, Settings};
use spanferry::job::PipelineFile;
use tokio::runtime::Runtime;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let (base, name) = (&std::env::temp_dir(), file.path().to_str().map(str::to_owned));
    let _ = PipelineFile::parse(text, base, &|name| Some(name.to_owned()));
    let settings = Settings {
        session_file: name.clone(),
        overrides_file: name.clone(),
        shards_file: name.clone(),
        transformation_context_file: name,
        table_overrides: Some(text.to_owned()),
        column_overrides: Some(text.to_owned()),
        ..Settings::default()
    };
    let _ = RUNTIME.block_on(Mapping::load(&settings, base));
});

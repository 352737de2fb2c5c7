//! Config from files: reading manifests, and following their changes.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use turnout_model::{Config, Problem, Resources, compile, load};

use crate::{
    switch::{Mode, Switch},
    watch::FileWatch,
};

/// Each file's name and content.
type Files = Vec<(String, Vec<u8>)>;

pub const NOTHING: &str = "the files hold no Switch, Route, Policy or SwitchSecret";
const MAX_FILE_BYTES: u64 = 64 << 20;

/// A directory stands for its `.yaml`, `.yml` and `.json` files, as it does for kubectl.
pub fn read(paths: &[PathBuf]) -> anyhow::Result<Files> {
    let mut files = Files::new();
    for path in paths {
        for file in list(path).with_context(|| format!("cannot read {}", path.display()))? {
            let mut content = Vec::new();
            let read =
                File::open(&file).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content));
            let size = read.with_context(|| format!("cannot read {}", file.display()))?;
            ensure!(
                size as u64 <= MAX_FILE_BYTES,
                "{} is over the limit of {MAX_FILE_BYTES} bytes",
                file.display()
            );
            files.push((file.display().to_string(), content));
        }
    }
    Ok(files)
}

fn list(path: &Path) -> std::io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| {
        let is_hidden = file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        !is_hidden
            && file
                .extension()
                .is_some_and(|extension| ["yaml", "yml", "json"].map(AsRef::as_ref).contains(&extension))
    });
    files.sort();
    Ok(files)
}

fn one_per_line(errors: &[impl ToString]) -> anyhow::Error {
    anyhow!(errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
}

pub fn parse(files: &Files) -> anyhow::Result<Resources> {
    let resources = load(files).map_err(|errors| one_per_line(&errors))?;
    ensure!(!resources.is_empty(), NOTHING);
    Ok(resources)
}

/// Unlike in a cluster, where each resource stands alone, files are taken whole or not at all.
pub fn compile_whole(resources: &Resources, previous: Option<&Config>) -> anyhow::Result<Config> {
    let config = compile(resources, previous);
    if config.problems().is_empty() { Ok(config) } else { Err(one_per_line(config.problems())) }
}

/// The valid manifests that a switch starts on.
pub struct Manifests {
    paths: Vec<PathBuf>,
    watch: FileWatch,
    files: Files,
    config: Arc<Config>,
}

impl Manifests {
    pub fn open(paths: Vec<PathBuf>) -> anyhow::Result<Self> {
        let (watch, files) = (FileWatch::new(&paths)?, read(&paths)?);
        let resources = if paths.is_empty() { Resources::default() } else { parse(&files)? };
        Ok(Self { paths, watch, files, config: compile_whole(&resources, None)?.into() })
    }

    pub fn has_switch_secrets(&self) -> bool {
        self.config.clients().next().is_some()
    }

    /// Applies them, and from then on each valid change.
    pub async fn follow(mut self, switch: &Switch) -> anyhow::Result<()> {
        self.apply(switch).await?;
        let shared = switch.clone();
        switch.spawn_until_stopping(async move {
            while !self.paths.is_empty() {
                self.watch.changed().await;
                if let Err(error) = self.reload(&shared).await {
                    shared.metrics.reload_failures.inc();
                    tracing::error!(error = format!("{error:#}"), "keeping the old config");
                }
            }
        });
        Ok(())
    }

    async fn reload(&mut self, switch: &Switch) -> anyhow::Result<()> {
        let files = tokio::task::block_in_place(|| read(&self.paths))?;
        if files == self.files {
            return Ok(());
        }
        self.files = files;
        self.config =
            tokio::task::block_in_place(|| compile_whole(&parse(&self.files)?, Some(&self.config)))?.into();
        if switch.mode == Mode::Development && self.has_switch_secrets() {
            tracing::warn!("still in development mode: restart the switch for SwitchSecrets to take effect");
        }
        self.apply(switch).await
    }

    async fn apply(&self, switch: &Switch) -> anyhow::Result<()> {
        switch.apply(self.config.clone()).await?;
        // In development mode every app: address is served, which the config cannot know.
        let matters = |warning: &&Problem| switch.mode == Mode::Authenticated || !warning.is_about_clients();
        self.config.warnings().iter().filter(matters).for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(routes = self.config.routes().count(), "config applied");
        Ok(())
    }
}

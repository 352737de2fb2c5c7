//! Config from files: reading manifests, and following their changes.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, anyhow, ensure};
use turnout_model::{Config, Key, Problem, Resources, compile, load};

use crate::{
    edri::Environment,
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
            files.push((file.display().to_string(), read_file(&file)?));
        }
    }
    Ok(files)
}

pub fn read_file(file: &Path) -> anyhow::Result<Vec<u8>> {
    let mut content = Vec::new();
    let read = File::open(file).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut content));
    let size = read.with_context(|| format!("cannot read {}", file.display()))?;
    ensure!(size as u64 <= MAX_FILE_BYTES, "{} is over the limit of {MAX_FILE_BYTES} bytes", file.display());
    Ok(content)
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

/// What is amiss with a config that a switch in this mode runs on.
pub fn warnings(config: &Config, mode: Mode) -> Vec<String> {
    let development = mode == Mode::Development;
    let unenforced = (development && config.clients().next().is_some())
        .then(|| "still in development mode: restart the switch for SwitchSecrets to take effect".to_owned());
    // In development mode every app: address is served, which the config cannot know.
    let others = config.warnings().iter().filter(|warning| !(development && warning.is_about_clients()));
    unenforced.into_iter().chain(others.map(Problem::to_string)).collect()
}

/// What a config is made of, and where that is read from.
struct Sources {
    paths: Vec<PathBuf>,
    edri: Environment,
}

/// The manifests, and the keys that EDRI's variables give.
type Content = (Files, Vec<Key>);

impl Sources {
    fn watched(&self) -> Vec<PathBuf> {
        self.paths.iter().chain(&self.edri.key_file).cloned().collect()
    }

    fn read(&self) -> anyhow::Result<Content> {
        Ok((read(&self.paths)?, self.edri.keys()?))
    }

    fn compile(&self, (files, keys): &Content, previous: Option<&Config>) -> anyhow::Result<Arc<Config>> {
        let mut resources = if self.paths.is_empty() { Resources::default() } else { parse(files)? };
        self.edri.amend(&mut resources, keys)?;
        Ok(compile_whole(&resources, previous)?.into())
    }
}

/// The valid manifests that a switch starts on.
pub struct Manifests {
    sources: Sources,
    watch: FileWatch,
    /// None after a read that failed.
    content: Option<Content>,
    config: Arc<Config>,
}

impl Manifests {
    pub fn open(paths: Vec<PathBuf>, edri: Environment) -> anyhow::Result<Self> {
        let sources = Sources { paths, edri };
        // A file that is missing is better named by the read than by the watch.
        let (watch, content) = (FileWatch::new(&sources.watched()), sources.read()?);
        Ok(Self { watch: watch?, config: sources.compile(&content, None)?, sources, content: Some(content) })
    }

    pub fn has_switch_secrets(&self) -> bool {
        self.config.clients().next().is_some()
    }

    /// Applies them, and from then on each valid change.
    pub async fn follow(mut self, switch: &Switch) -> anyhow::Result<()> {
        self.apply(switch).await?;
        let shared = switch.clone();
        switch.spawn_until_stopping(async move {
            while !self.sources.watched().is_empty() {
                self.watch.changed().await;
                if let Err(error) = self.reload(&shared).await {
                    let error = format!("{error:#}");
                    shared.refused_files.send_replace(Some(error.clone()));
                    shared.metrics.reload_failures.inc();
                    tracing::error!(error, "keeping the old config");
                }
            }
        });
        Ok(())
    }

    async fn reload(&mut self, switch: &Switch) -> anyhow::Result<()> {
        let before = self.content.take();
        let content = self.content.insert(tokio::task::block_in_place(|| self.sources.read())?);
        if before.as_ref() == Some(content) {
            return Ok(());
        }
        self.config = tokio::task::block_in_place(|| self.sources.compile(content, Some(&self.config)))?;
        switch.refused_files.send_replace(None);
        self.apply(switch).await
    }

    async fn apply(&self, switch: &Switch) -> anyhow::Result<()> {
        switch.apply(self.config.clone()).await?;
        warnings(&self.config, switch.mode).iter().for_each(|warning| tracing::warn!("{warning}"));
        tracing::info!(routes = self.config.routes().count(), "config applied");
        Ok(())
    }
}

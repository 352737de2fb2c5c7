//! What one run is given: the programs, an empty directory, and how much of the full work to do.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::process::version;

#[derive(Clone, clap::Args)]
pub struct Programs {
    /// The switch [default: the `turnout` beside this program]
    #[arg(long, value_name = "PATH", env = "TURNOUT_BIN")]
    turnout: Option<PathBuf>,
    #[arg(long, value_name = "PATH", env = "NATS_SERVER", default_value = "nats-server")]
    pub nats_server: PathBuf,
    #[arg(long, value_name = "PATH", env = "REDIS_SERVER", default_value = "redis-server")]
    pub redis_server: PathBuf,
    #[arg(long, value_name = "PATH", env = "MOSQUITTO", default_value = "mosquitto")]
    pub mosquitto: PathBuf,
    /// A Python that has edri
    #[arg(long, value_name = "PATH", env = "EDRI_PYTHON", default_value = "python3")]
    pub edri_python: PathBuf,
    /// A Python that has relayfabric-sdk
    #[arg(long, value_name = "PATH", env = "RELAYFABRIC_PYTHON", default_value = "python3")]
    pub relayfabric_python: PathBuf,
}

impl Programs {
    pub fn turnout(&self) -> Result<PathBuf> {
        Ok(match &self.turnout {
            Some(given) => std::path::absolute(given)?,
            None => std::env::current_exe()?.with_file_name("turnout"),
        })
    }

    pub async fn versions(&self) -> Result<Vec<String>> {
        let package = |name| format!("import importlib.metadata as m; print('{name}', m.version('{name}'))");
        let questions: [(&Path, &[&str]); 6] = [
            (&self.turnout()?, &["--version"]),
            (&self.nats_server, &["--version"]),
            (&self.redis_server, &["--version"]),
            (&self.mosquitto, &["--help"]),
            (&self.edri_python, &["-c", &package("edri")]),
            (&self.relayfabric_python, &["-c", &package("relayfabric-sdk")]),
        ];
        let mut versions = Vec::new();
        for (program, arguments) in questions {
            versions.push(version(program, arguments).await?);
        }
        Ok(versions)
    }
}

pub struct Site {
    pub programs: Programs,
    directory: TempDir,
    scale: f64,
}

impl Site {
    pub fn new(programs: &Programs, parent: &Path, scale: f64) -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("turnout-bench-").tempdir_in(parent);
        let directory =
            directory.with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        Ok(Self { programs: programs.clone(), directory, scale })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Makes the file, and gives its path.
    pub fn write(&self, name: &str, text: impl AsRef<[u8]>) -> Result<PathBuf> {
        std::fs::write(self.path(name), text)?;
        Ok(self.path(name))
    }

    pub fn count(&self, full: u32) -> u32 {
        (f64::from(full) * self.scale).ceil() as u32
    }

    pub fn seconds(&self, full: f64) -> Duration {
        Duration::from_secs_f64(full * self.scale)
    }
}

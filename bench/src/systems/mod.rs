//! How each system is started and driven.

mod jetstream;
mod redis;
mod turnout;

use std::path::{Path, PathBuf};

use anyhow::Result;
use turnout_workload::Work;

use crate::process::{self, Sample};

#[derive(clap::Args)]
pub struct Programs {
    /// The switch [default: the `turnout` beside this program]
    #[arg(long, value_name = "PATH")]
    turnout: Option<PathBuf>,
    #[arg(long, value_name = "PATH", env = "NATS_SERVER", default_value = "nats-server")]
    nats_server: PathBuf,
    #[arg(long, value_name = "PATH", env = "REDIS_SERVER", default_value = "redis-server")]
    redis_server: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum System {
    Turnout,
    TurnoutTls,
    #[value(name = "jetstream")]
    #[serde(rename = "jetstream")]
    JetStream,
    RedisEverysec,
    RedisAlways,
}

impl System {
    pub fn title(self) -> &'static str {
        match self {
            Self::Turnout => "Turnout",
            Self::TurnoutTls => "Turnout, TLS",
            Self::JetStream => "NATS JetStream, file store",
            Self::RedisEverysec => "Redis Streams, `appendfsync everysec`",
            Self::RedisAlways => "Redis Streams, `appendfsync always`",
        }
    }

    pub fn is_peer(self) -> bool {
        !matches!(self, Self::Turnout | Self::TurnoutTls)
    }

    pub fn syncs_before_acknowledging(self) -> bool {
        !matches!(self, Self::JetStream | Self::RedisEverysec)
    }

    pub fn version(self, programs: &Programs) -> Result<String> {
        process::version(&self.program(programs)?)
    }

    /// Starts the system with its data in `directory`, does the work once, and stops it.
    pub async fn measure(self, work: Work, programs: &Programs, directory: &Path) -> Result<Sample> {
        let program = &self.program(programs)?;
        match self {
            Self::Turnout => turnout::measure(program, directory, work, false).await,
            Self::TurnoutTls => turnout::measure(program, directory, work, true).await,
            Self::JetStream => jetstream::measure(program, directory, work).await,
            Self::RedisEverysec => redis::measure(program, directory, work, "everysec").await,
            Self::RedisAlways => redis::measure(program, directory, work, "always").await,
        }
    }

    fn program(self, programs: &Programs) -> Result<PathBuf> {
        Ok(match (self, &programs.turnout) {
            (Self::Turnout | Self::TurnoutTls, Some(given)) => given.clone(),
            (Self::Turnout | Self::TurnoutTls, None) => std::env::current_exe()?.with_file_name("turnout"),
            (Self::JetStream, _) => programs.nats_server.clone(),
            (Self::RedisEverysec | Self::RedisAlways, _) => programs.redis_server.clone(),
        })
    }
}

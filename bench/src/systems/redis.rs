//! Redis Streams with the append-only file, set up for speed: pipelined commands, one `XACK` for
//! each batch, no snapshots or rewrites, and nothing deleted during the run.

use anyhow::{Result, bail};
use bytes::Bytes;
use redis::{AsyncConnectionConfig, Client, Pipeline, Value, aio::MultiplexedConnection};
use turnout_workload::{Consumer, Group, Publisher, Work};

use crate::{
    process::{Server, command, free_address},
    sample::{Sample, flow},
    site::Site,
};

const NAME: &str = "bench";

pub async fn measure(site: &Site, work: Work, fsync: &str) -> Result<Sample> {
    let (address, mut command) = (free_address()?, command(&site.programs.redis_server));
    command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", ""]);
    command.args(["--appendonly", "yes", "--appendfsync", fsync, "--auto-aof-rewrite-percentage", "0"]);
    command.arg("--dir").arg(site.path(""));
    let mut server = Server::start(site, "redis", command)?;
    let (client, config) = (
        Client::open(format!("redis://{address}"))?,
        AsyncConnectionConfig::new().set_response_timeout(None),
    );
    let connect = async || Ok(client.get_multiplexed_async_connection_with_config(&config).await?);
    let (publishing, mut consuming) = (server.ready(connect).await?, connect().await?);
    redis::cmd("XGROUP").arg(&["CREATE", NAME, NAME, "$", "MKSTREAM"]).exec_async(&mut consuming).await?;
    let receiver = Receiver { connection: consuming, count: work.prefetch(), commands: Pipeline::new() };
    flow(&server, None, work, vec![Group::pair(Sender(publishing), receiver)]).await
}

struct Sender(MultiplexedConnection);

impl Publisher for Sender {
    async fn publish(&mut self, bodies: Vec<Bytes>) -> Result<impl Future<Output = Result<()>> + use<>> {
        let (mut commands, mut connection) = (Pipeline::with_capacity(bodies.len()), self.0.clone());
        for body in &bodies {
            commands.cmd("XADD").arg(NAME).arg("*").arg("b").arg(&body[..]);
        }
        // Spawned, since a pipeline is sent only once it is polled.
        let sent = tokio::spawn(async move { commands.exec_async(&mut connection).await });
        Ok(async { Ok(sent.await??) })
    }
}

struct Receiver {
    connection: MultiplexedConnection,
    count: u32,
    /// The acknowledgement of the last batch, which goes with the request for the next.
    commands: Pipeline,
}

impl Consumer for Receiver {
    async fn consume(&mut self, mut inspect: impl FnMut(&[u8]) -> Result<()> + Send) -> Result<()> {
        let read = self.commands.cmd("XREADGROUP").arg(&["GROUP", NAME, NAME, "BLOCK", "0", "COUNT"]);
        let replies: Value =
            read.arg(self.count).arg(&["STREAMS", NAME, ">"]).query_async(&mut self.connection).await?;
        self.commands.clear();
        self.commands.cmd("XACK").arg(NAME).arg(NAME);
        // The replies, the streams read, then a stream's name and entries.
        for entry in items(last(last(last(&replies)?)?)?)? {
            let ([Value::BulkString(id), _], Value::BulkString(body)) = (items(entry)?, last(last(entry)?)?)
            else {
                bail!("Redis sent an entry without an id and a body");
            };
            inspect(body)?;
            self.commands.arg(id);
        }
        Ok(())
    }

    async fn finish(mut self) -> Result<()> {
        Ok(self.commands.exec_async(&mut self.connection).await?)
    }
}

fn items(value: &Value) -> Result<&[Value]> {
    match value {
        Value::Array(items) if !items.is_empty() => Ok(items),
        other => bail!("Redis sent {other:?} in place of a list"),
    }
}

fn last(value: &Value) -> Result<&Value> {
    items(value).map(|items| &items[items.len() - 1])
}

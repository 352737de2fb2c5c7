//! Attachments, stored once per content. In a record, an attachment's data is its hash and its size.
//!
//! A message with attachments is alone in its run, so they live as long as that run or a kept copy.

use bytes::Bytes;
use rusqlite::{Row, params};
use sha2::{Digest, Sha256};
use turnout_wire::Message;

use super::{Record, Result, Seq, Store};

type Hash = [u8; 32];

/// The content of one attachment.
pub struct Detached {
    pub hash: Hash,
    pub data: Bytes,
}

impl Detached {
    pub fn new(data: Bytes) -> Self {
        Self { hash: Sha256::digest(&data).into(), data }
    }
}

fn parse_reference(reference: &[u8]) -> Option<(&Hash, u64)> {
    let (hash, size) = reference.split_first_chunk()?;
    Some((hash, u64::from_be_bytes(size.try_into().ok()?)))
}

impl Record {
    /// What [`Message::size`] was when the message arrived.
    pub fn size(&self) -> u64 {
        let references = self.message.attachments.iter().filter_map(|file| parse_reference(&file.data));
        self.message.body.len() as u64 + references.map(|(_, size)| size).sum::<u64>()
    }
}

impl Store {
    pub fn attachment_bytes(&self) -> u64 {
        self.attachment_bytes
    }

    pub fn has_attachment(&self, content: &Detached) -> Result<bool> {
        Ok(self.value::<bool>("SELECT 1 FROM attachments WHERE hash = ?", [content.hash])?.is_some())
    }

    /// Stores an attachment of message `seq`, and returns the reference that stands for it in the record.
    pub fn insert_attachment(&mut self, seq: Seq, content: &Detached) -> Result<Bytes> {
        if !self.has_attachment(content)? {
            self.write("INSERT INTO attachments VALUES (?, ?)", params![content.hash, &content.data[..]])?;
            self.attachment_bytes += content.data.len() as u64;
        }
        self.write("INSERT OR IGNORE INTO attached VALUES (?, ?)", params![seq, content.hash])?;
        Ok([&content.hash[..], &(content.data.len() as u64).to_be_bytes()].concat().into())
    }

    /// Replaces the references in a stored message by their content. False if any is missing or damaged.
    #[inline]
    pub fn attach(&self, message: &mut Message) -> Result<bool> {
        for attachment in &mut message.attachments {
            let Some((hash, _)) = parse_reference(&attachment.data) else { return Ok(false) };
            let data: Option<Vec<u8>> = self.value("SELECT data FROM attachments WHERE hash = ?", [hash])?;
            match data.map(|data| Detached::new(data.into())) {
                Some(content) if content.hash == *hash => attachment.data = content.data,
                _ => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Lets go of the attachments of message `seq`, once nothing holds the message.
    pub(super) fn release_attachments(&mut self, seq: Seq) -> Result<()> {
        let unheld = "SELECT hash FROM attached WHERE seq = ?1
                      AND NOT EXISTS (SELECT 1 FROM runs WHERE first = ?1)
                      AND NOT EXISTS (SELECT 1 FROM kept WHERE seq = ?1)";
        for hash in self.rows(unheld, [seq], |row: &Row| row.get::<_, Hash>(0))? {
            self.write("DELETE FROM attached WHERE seq = ? AND hash = ?", params![seq, hash])?;
            let unused = "SELECT length(data) FROM attachments WHERE hash = ?1
                          AND NOT EXISTS (SELECT 1 FROM attached WHERE hash = ?1)";
            if let Some(size) = self.value::<u64>(unused, [hash])? {
                self.write("DELETE FROM attachments WHERE hash = ?", [hash])?;
                self.attachment_bytes = self.attachment_bytes.saturating_sub(size);
            }
        }
        Ok(())
    }
}

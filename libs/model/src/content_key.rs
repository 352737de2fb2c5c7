use sha2::{Digest, Sha256};
use turnout_wire::{Address, Message};

/// The duplicate key of a message that has no id. Priority, headers and file names play no part.
pub fn content_key(source: &Address, message: &Message) -> [u8; 32] {
    let created_at = message.created_at.map(i64::to_be_bytes);
    let mut attachments: Vec<_> = message.attachments.iter().map(|file| Sha256::digest(&file.data)).collect();
    attachments.sort_unstable();

    let fields: [&[u8]; 5] = [
        source.as_str().as_bytes(),
        message.sender.as_bytes(),
        message.kind.as_bytes(),
        created_at.as_ref().map_or(&[], |bytes| bytes),
        &message.body,
    ];
    let mut hash = Sha256::new();
    for field in fields.into_iter().chain(attachments.iter().map(|digest| digest.as_slice())) {
        hash.update((field.len() as u64).to_be_bytes());
        hash.update(field);
    }
    hash.finalize().into()
}

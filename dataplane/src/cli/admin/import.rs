//! `turnout import`.

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use turnout_model::{Import, import};

use super::or_standard_input;
use crate::{cli::output, manifests};

#[derive(clap::Args)]
pub struct Options {
    /// A RelayFabric config, such as relayfabric.yaml; - is standard input
    file: PathBuf,
    /// Print JSON, with the manifests as one string beside the notes
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn run(self) -> Result<()> {
        ensure!(!self.file.is_dir(), "{} is a directory: name the config file", self.file.display());
        let (name, content) = manifests::read(&[or_standard_input(self.file)])?.swap_remove(0);
        let imported = import(&name, &content)?;
        if self.json {
            return output::print_json(&imported);
        }
        let Import { manifests, notes } = imported;
        let heading = (!notes.is_empty()).then(|| "Left out, changed, or still to be supplied:".to_owned());
        let comments = heading.into_iter().chain(notes.iter().map(|note| format!("- {note}")));
        let comments: String = comments.map(|line| format!("# {}\n", output::escape(&line))).collect();
        // Where both streams are one screen, the notes are shown once.
        if io::stdout().is_terminal() {
            output::write(output::escape_lines(manifests).as_bytes())?;
            return output::write(format!("\n{comments}").as_bytes());
        }
        notes.iter().for_each(|note| output::remark(format_args!("note: {note}")));
        output::write((comments + &manifests).as_bytes())
    }
}

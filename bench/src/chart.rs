//! The rates as an SVG bar chart, with a panel for each scenario that has a target for one.

use crate::{markdown::number, sample::RATE, table::Table};

const PANEL: usize = 480;
const NAMES: usize = 200;
const LONGEST_BAR: f64 = 210.0;
const LINE: usize = 19;

pub fn draw(tables: &[Table]) -> String {
    let panels = tables.iter().filter(|table| table.verdicts.iter().any(|verdict| verdict.figure.1 == RATE));
    let (mut shapes, mut top) = (String::new(), 3 * LINE);
    for pair in panels.collect::<Vec<_>>().chunks(2) {
        for (column, table) in pair.iter().enumerate() {
            let left = 16 + column * PANEL;
            shapes += &format!("<g transform=\"translate({left} {top})\">\n{}</g>\n", panel(table));
        }
        top += (pair.iter().map(|table| table.rows.len()).max().unwrap_or(0) + 2) * LINE;
    }
    let width = 2 * PANEL;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {top}" width="{width}" height="{top}" font-family="sans-serif" font-size="12" fill="#1f2328">
<rect width="{width}" height="{top}" fill="#fff"/>
<text x="16" y="24" font-size="14">Messages a second, published, received and acknowledged. Each panel has its own scale.</text>
{shapes}</svg>
"##
    )
}

fn panel(table: &Table) -> String {
    let rates = || table.rows.iter().filter_map(|row| Some((row.system, *row.medians.get(RATE)?)));
    let fastest = rates().map(|(_, rate)| rate).fold(0.0, f64::max);
    let mut shapes = format!("<text font-weight=\"bold\" font-size=\"13\">{}</text>\n", text(table.title));
    for (index, (system, rate)) in rates().enumerate() {
        let (y, length) = ((index + 1) * LINE, (rate / fastest * LONGEST_BAR).ceil() as usize);
        let colour = if system.starts_with("Turnout") { "#0969da" } else { "#8c959f" };
        shapes += &format!(
            r#"<text y="{y}">{}</text><rect x="{NAMES}" y="{}" width="{length}" height="14" fill="{colour}"/><text x="{}" y="{y}">{}</text>"#,
            text(system),
            y - 11,
            NAMES + length + 5,
            number(rate)
        );
        shapes.push('\n');
    }
    shapes
}

/// From Markdown to XML.
fn text(name: &str) -> String {
    name.replace('`', "").replace('&', "&amp;").replace('<', "&lt;")
}

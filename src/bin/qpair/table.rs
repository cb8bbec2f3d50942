//! Text in aligned columns.

use std::fmt;

/// Writes `rows` after `indent` blanks, each column as wide as its widest cell.
pub fn write(f: &mut fmt::Formatter<'_>, indent: usize, rows: &[Vec<String>]) -> fmt::Result {
    let width = |column: usize| -> usize {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    for row in rows {
        let cells: Vec<String> =
            row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}", width(at))).collect();
        writeln!(f, "{:indent$}{}", "", cells.join("  ").trim_end())?;
    }
    Ok(())
}

/// A row from anything printable.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}
pub(crate) use row;

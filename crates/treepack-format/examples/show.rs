//! Prints the tree of each frame in a file: `cargo run -p treepack-format --example show -- FILE`.

use std::io::{self, Write};
use std::process::ExitCode;

use treepack_format::dtype::Dtype;
use treepack_format::{BlobKind, Frame, Kind, MAX_DEPTH, Reader, Value};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The most items shown of a container, bytes of a string, and lines of a frame.
const ITEMS: usize = 30;
const BYTES: usize = 200;
const LINES: usize = 10_000;

fn main() -> ExitCode {
    let Some(path) = std::env::args_os().nth(1) else {
        eprintln!("usage: show FILE");
        return ExitCode::from(2);
    };
    let shown = std::fs::read(&path).map_err(Into::into).and_then(|file| show_frames(&file));
    shown.map_err(|error| eprintln!("{}: {error}", path.display())).map_or(1, |()| 0).into()
}

fn show_frames(mut file: &[u8]) -> Outcome {
    loop {
        let frame = Frame::split_off(&mut file, None)?;
        show(frame.reader(), frame.root()?, "", 0, &mut { LINES })?;
        if file.is_empty() {
            return Ok(());
        }
    }
}

fn show(reader: Reader, value: Value, name: &str, depth: usize, lines: &mut usize) -> Outcome {
    writeln!(io::stdout(), "{:1$}{name}{2}", "", 2 * depth, label(value)?)?;
    *lines = lines.saturating_sub(1);
    let Some((keys, values)) = value.parts()? else {
        let state = value.state()?.filter(|_| depth < MAX_DEPTH);
        return state.map_or(Ok(()), |state| show(reader, state, "state: ", depth + 1, lines));
    };
    for (index, item) in values.iter(reader).enumerate() {
        if index == ITEMS || *lines == 0 || depth == MAX_DEPTH {
            return Ok(writeln!(
                io::stdout(),
                "{:1$}  and {2} more",
                "",
                2 * depth,
                values.len() - index
            )?);
        }
        let key = keys.as_ref().map(|keys| keys.get(reader, index)).transpose()?.flatten();
        let name = key.map_or_else(|| Ok(index.to_string()), label)?;
        show(reader, item?, &format!("{name}: "), depth + 1, lines)?;
    }
    Ok(())
}

fn label(value: Value) -> Outcome<String> {
    let start = |bytes: &[u8]| bytes[..bytes.len().min(BYTES)].to_vec();
    let text = |bytes: &[u8]| String::from_utf8_lossy(&start(bytes)).escape_debug().to_string();
    let length = value.length()?.map(|length| format!("[{length}]")).unwrap_or_default();
    Ok(match value.kind()? {
        Kind::Bool(truth) => truth.to_string(),
        Kind::Int(int) => int.to_string(),
        Kind::Float(float) => format!("{float:?}"),
        Kind::Blob(BlobKind::Str, bytes) => format!("\"{}\"", text(bytes)),
        Kind::Wide(wide) => format!("\"{}\"", text(&wide.to_utf8(BYTES))),
        Kind::Blob(kind, bytes) => format!("{kind:?} b\"{}\"", start(bytes).escape_ascii()),
        Kind::Array { dtype: Dtype::Plain(plain), shape, .. } => {
            format!("{}{shape:?}", plain.name())
        }
        Kind::Array { dtype, shape, .. } => format!("{dtype:?}{shape:?}"),
        kind => text(kind.name().as_bytes()) + &length,
    })
}

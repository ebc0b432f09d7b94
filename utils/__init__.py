"""What every package uses: reading files, printing tables, sizes, memos and logs."""

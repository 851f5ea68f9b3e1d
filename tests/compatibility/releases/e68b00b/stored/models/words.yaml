name: words
backend: scripted
download_files:
- filename: words.txt
  uri: github:shop/files/words.txt

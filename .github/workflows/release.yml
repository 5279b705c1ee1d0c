# A tag builds the wheels and publishes them. A run by hand only builds them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        python: ["3.10", "3.11", "3.12"]
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Check that the tag is the project's version
        if: github.ref_type == 'tag'
        run: grep --fixed-strings "project(verglas VERSION ${GITHUB_REF_NAME#v} " CMakeLists.txt
      - uses: mamba-org/setup-micromamba@v2
      - run: make dist DIST_PYTHON=${{ matrix.python }}
      - name: Keep one sdist
        if: matrix.python != '3.12'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
